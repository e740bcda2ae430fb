#pragma once

#include <atomic>

#include "streams/stream.h"
#include "support/reentry.h"
#include "tessalloc/inspect.h"

namespace tessalloc {

// Passes one device's changes on to the user's hooks. It is written inside the device's lock.
class Journal {
 public:
  explicit Journal(int device) : device_(device) {}

  // They must outlive the journal.
  void set_hooks(const tessalloc_hooks* hooks) {
    observing_ = hooks->observe ? hooks : nullptr;
    collecting_ = hooks->collect ? hooks : nullptr;
  }

  bool observed() const { return observing_.load(std::memory_order_relaxed) != nullptr; }

  [[gnu::noinline]] void report(tessalloc_action action, Address address, size_t bytes,
                                const Stream* stream, tessalloc_pool pool) const {
    const tessalloc_hooks* hooks = observing_;
    if (!hooks) return;
    const Inside inside;
    const tessalloc_change change{action,
                                  device_,
                                  reinterpret_cast<void*>(address),
                                  bytes,
                                  stream ? stream->handle() : nullptr,
                                  pool};
    hooks->observe(hooks->context, &change);
  }

  // Outside every lock.
  void collect() const {
    if (const tessalloc_hooks* hooks = collecting_) hooks->collect(hooks->context);
  }

  int64_t next_serial() { return serials_++; }

 private:
  std::atomic<const tessalloc_hooks*> observing_{nullptr};
  std::atomic<const tessalloc_hooks*> collecting_{nullptr};
  int device_;
  int64_t serials_ = 0;
};

}  // namespace tessalloc
