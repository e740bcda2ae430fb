// std::mutex, in a form that the thread-safety analysis understands.
#pragma once

#include <mutex>

#include "support/annotations.h"

namespace tessalloc {

class CAPABILITY Mutex {
 public:
  void lock() ACQUIRE() NO_LOCK_ANALYSIS { mutex_.lock(); }
  void unlock() RELEASE() NO_LOCK_ANALYSIS { mutex_.unlock(); }

  // Runs `action` inside the lock, unless another thread has it.
  template <class Action>
  void run_if_free(Action&& action) NO_LOCK_ANALYSIS {
    if (const std::unique_lock held(mutex_, std::try_to_lock); held) action();
  }

 private:
  std::mutex mutex_;
};

class SCOPED_CAPABILITY MutexGuard {
 public:
  explicit MutexGuard(Mutex& mutex) ACQUIRE(mutex) : mutex_(mutex) { mutex.lock(); }
  ~MutexGuard() RELEASE() { mutex_.unlock(); }
  MutexGuard(const MutexGuard&) = delete;
  MutexGuard& operator=(const MutexGuard&) = delete;

 private:
  Mutex& mutex_;
};

// Lets go of a mutex until the end of its scope.
class SCOPED_CAPABILITY MutexGap {
 public:
  explicit MutexGap(Mutex& mutex) RELEASE(mutex) : mutex_(mutex) { mutex.unlock(); }
  ~MutexGap() RELEASE() { mutex_.lock(); }
  MutexGap(const MutexGap&) = delete;
  MutexGap& operator=(const MutexGap&) = delete;

 private:
  Mutex& mutex_;
};

}  // namespace tessalloc
