#pragma once

#include <atomic>
#include <memory>

#include "streams/stream.h"
#include "support/recorder.h"
#include "support/reentry.h"
#include "tessalloc/inspect.h"

namespace tessalloc {

// Passes one device's changes on to the user's hooks and to the trace. It is written inside the
// device's lock.
class Journal {
 public:
  explicit Journal(int device) : device_(device) {}

  // They must outlive the journal.
  void set_hooks(const tessalloc_hooks* hooks) {
    observing_ = hooks->observe ? hooks : nullptr;
    hooks_ = hooks;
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
    const tessalloc_hooks* hooks = hooks_;
    if (hooks && hooks->collect) hooks->collect(hooks->context);
  }

  bool may_spill() const {
    const tessalloc_hooks* hooks = hooks_;
    return !hooks || !hooks->may_spill || hooks->may_spill(hooks->context) != 0;
  }

  void record(Recorder::Kind kind, uint64_t number = 0, uint64_t tag = 0) const {
    if (recorder) recorder->write(kind, number, tag);
  }

  int64_t next_serial() { return serials_++; }

  std::unique_ptr<Recorder> recorder;  // set before the first request, if ever

 private:
  std::atomic<const tessalloc_hooks*> observing_{nullptr};
  std::atomic<const tessalloc_hooks*> hooks_{nullptr};
  int device_;
  int64_t serials_ = 0;
};

}  // namespace tessalloc
