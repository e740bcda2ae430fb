#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "streams/stream.h"
#include "support/spin_lock.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

// The streams that have used one device's memory, and the progress of that device. Some of the
// streams may belong to other devices.
class StreamSet {
 public:
  explicit StreamSet(Driver& home) : device_(home) {}

  Stream& get(Driver& driver, const tessalloc_stream& named) {
    if (!recent_ || recent_key_ != named.handle || &recent_->driver() != &driver) {
      look_up(driver, named.handle);
    }
    if (named.persistent) recent_->set_persistent();
    return *recent_;
  }

  // Asks for memory with no work of its own, and so gets only what is finished with.
  Stream& detached() { return detached_ ? *detached_ : *(detached_ = &add_unnamed()); }
  // Never asks, and so its memory waits for its marks whichever stream wants it.
  Stream& nobody() { return nobody_ ? *nobody_ : *(nobody_ = &add_unnamed()); }

  Progress& device() { return device_; }

  // Learns what the device has finished, without waiting. `caller` is known to exist. A device that
  // is far behind gets a new fence only if `urgent`, which bounds the events that a stuck one
  // holds.
  void refresh(const Stream* caller, bool urgent);

  // The rest take `state` themselves, and are not inside it while they call the driver.

  // An estimate from the first streams that were seen.
  bool any_busy(SpinLock& state, const Stream* caller) const;
  bool any_capturing(SpinLock& state, const Driver& device, const Stream* caller) const;

  // Waits for all ticks of these so far: by a fence, or else by synchronising their device. Where a
  // capture may be under way, ticks without a fence stay unfinished.
  void wait_for(const std::vector<Progress*>& all, SpinLock& state, const Stream* caller);

 private:
  void look_up(Driver& driver, StreamHandle handle);
  Stream& add(Driver& driver, StreamHandle handle);
  Stream& add_unnamed() { return add(device_.driver(), nullptr); }
  std::vector<const Stream*> existing(const Stream* caller, size_t most) const;
  bool may_be_capturing(const Stream* caller) const;

  Progress device_;
  Stream* detached_ = nullptr;
  Stream* nobody_ = nullptr;
  Stream* recent_ = nullptr;
  StreamHandle recent_key_ = nullptr;
  std::vector<std::unique_ptr<Stream>> streams_;
  std::map<std::pair<Driver*, void*>, Stream*> by_key_;
};

}  // namespace tessalloc
