#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "streams/stream.h"
#include "support/spin_lock.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

// The marks that a stream has to wait for before it may reuse some memory.
class Prerequisites {
 public:
  explicit Prerequisites(Stream& waiter) : waiter_(waiter) {}

  void add(Mark mark);

  // Queues one wait for each other stream, and returns how many.
  size_t enforce();

 private:
  Stream& waiter_;
  std::vector<Mark> latest_;
};

// The streams that have used one device's memory. Some may belong to other devices.
class StreamSet {
 public:
  Stream& get(Driver& driver, const tessalloc_stream& named) {
    if (!recent_ || recent_key_ != named.handle || &recent_->driver() != &driver) {
      look_up(driver, named.handle);
    }
    if (named.persistent) recent_->set_persistent();
    return *recent_;
  }

  // A stream with no work, ever. It can take only memory that every other stream has finished with.
  Stream& detached(Driver& driver);

  // Learns what has finished, without waiting. `caller` is known to exist. A stream that is far
  // behind gets a new fence only if `urgent`, which bounds the events that a stuck one holds.
  void refresh(Stream* caller, bool urgent);

  bool all_finished() const;
  // Whether some other stream may be gone, with marks that no fence covers.
  bool any_unreachable(const Stream* caller) const;

  // These take `state` themselves, and are not inside it while they call the driver.
  bool any_busy(SpinLock& state, const Stream* caller) const;
  bool any_capturing(SpinLock& state, const Driver& device, const Stream* caller) const;

  // Waits for each device with unfinished marks, and with `drain` for `home` in any case. Where a
  // capture may be under way it waits for the fences only. Returns the devices waited for whole.
  std::set<Driver*> synchronize(SpinLock& state, const Stream* caller, Driver& home, bool drain);

 private:
  void look_up(Driver& driver, StreamHandle handle);
  std::vector<const Stream*> existing(SpinLock& state, const Stream* caller) const;

  Stream* detached_ = nullptr;
  Stream* recent_ = nullptr;
  StreamHandle recent_key_ = nullptr;
  std::vector<std::unique_ptr<Stream>> streams_;
  std::map<std::pair<Driver*, void*>, Stream*> by_key_;
};

}  // namespace tessalloc
