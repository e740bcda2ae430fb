#pragma once

#include <atomic>
#include <list>

#include "support/mutex.h"
#include "tessalloc/inspect.h"
#include "tessalloc/origins.h"

namespace tessalloc {

// What an adapter has told the allocator, for all devices. It may change at any time.
class Hooks {
 public:
  void set(const tessalloc_hooks& hooks) {
    const MutexGuard guard(mutex_);
    const tessalloc_hooks* kept = &all_ever_set_.emplace_back(hooks);
    observing_ = hooks.observe ? kept : nullptr;
    current_ = kept;
  }

  // Null unless there is an `observe` function. The cached path asks this.
  const tessalloc_hooks* observing() const { return observing_.load(std::memory_order_acquire); }

  tessalloc_hooks get() const {
    const tessalloc_hooks* hooks = current_;
    return hooks ? *hooks : tessalloc_hooks{};
  }

  void set_interpreter(const tessalloc_interpreter* interpreter) {
    const MutexGuard guard(mutex_);
    interpreter_ = interpreter ? &interpreters_.emplace_back(*interpreter) : nullptr;
  }
  // Null unless one is set. The cached path asks this.
  const tessalloc_interpreter* interpreter() const {
    return interpreter_.load(std::memory_order_acquire);
  }

 private:
  std::atomic<const tessalloc_hooks*> observing_{nullptr};
  std::atomic<const tessalloc_hooks*> current_{nullptr};
  std::atomic<const tessalloc_interpreter*> interpreter_{nullptr};
  mutable Mutex mutex_;
  std::list<tessalloc_hooks> all_ever_set_ GUARDED_BY(mutex_);  // earlier ones may still be running
  std::list<tessalloc_interpreter> interpreters_ GUARDED_BY(mutex_);
};

}  // namespace tessalloc
