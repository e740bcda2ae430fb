#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "streams/stream.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

// The streams that have used one device's memory, and that device's clock. Some of the streams may
// belong to other devices.
class StreamSet {
 public:
  explicit StreamSet(Gpu& home) : home_(home), clock_(home) {}

  Gpu& home() const { return home_; }

  Stream& get(Gpu& gpu, const tessalloc_stream& named) REQUIRES(block_lock) {
    if (!recent_ || recent_key_ != named.handle || &recent_->gpu() != &gpu) {
      look_up(gpu, named.handle);
    }
    if (named.persistent) recent_->set_persistent();
    return *recent_;
  }
  Stream& get(const tessalloc_stream& named) REQUIRES(block_lock) { return get(home_, named); }

  // This stream asks for memory with no work of its own, and so gets only what is finished with.
  Stream& detached() REQUIRES(block_lock) {
    return detached_ ? *detached_ : *(detached_ = &add(home_, nullptr));
  }
  // This one never asks, so its memory waits for its marks whichever stream wants it.
  Stream& nobody() REQUIRES(block_lock) {
    return nobody_ ? *nobody_ : *(nobody_ = &add(home_, nullptr));
  }

  Progress& clock() REQUIRES(block_lock) { return clock_; }

  // Learns what the device has finished, without waiting. `caller` is known to exist. A device that
  // is far behind gets a new fence only if `urgent`, so that a stuck one does not collect events.
  void refresh(const Stream* caller, bool urgent) REQUIRES(block_lock);

  // Those of the first `most` streams that may be passed to the driver, and `caller`.
  std::vector<const Stream*> existing(const Stream* caller, size_t most) const REQUIRES(block_lock);

 private:
  void look_up(Gpu& gpu, StreamHandle handle) REQUIRES(block_lock);
  Stream& add(Gpu& gpu, StreamHandle handle) REQUIRES(block_lock);

  Gpu& home_;
  Progress clock_ GUARDED_BY(block_lock);
  Stream* detached_ GUARDED_BY(block_lock) = nullptr;
  Stream* nobody_ GUARDED_BY(block_lock) = nullptr;
  Stream* recent_ GUARDED_BY(block_lock) = nullptr;
  StreamHandle recent_key_ GUARDED_BY(block_lock) = nullptr;
  std::vector<std::unique_ptr<Stream>> streams_ GUARDED_BY(block_lock);
  std::map<std::pair<Gpu*, void*>, Stream*> by_key_ GUARDED_BY(block_lock);
};

// Asks the gate, and the driver about those of the streams that belong to `gpu`.
bool none_captures(const Gpu& gpu, const std::vector<const Stream*>& streams);

}  // namespace tessalloc
