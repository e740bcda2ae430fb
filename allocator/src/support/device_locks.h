// Note [Two locks]
// A device's block lock guards its blocks, streams and figures. It is all that a cached allocation
// or a free takes, and it is never held across a driver call that can block. The growth lock is
// taken first, guards the pages and mappings, and lets one thread at a time change them. That
// thread plans and claims under the block lock, calls the driver outside it, and commits under it
// again.
#pragma once

#include <array>
#include <mutex>
#include <utility>

#include "support/annotations.h"
#include "support/reentry.h"
#include "support/spin_lock.h"

namespace tessalloc {

// Clang cannot tell that two parts of a device refer to the same lock. So annotations name these
// two, which stand for the locks of whichever device the thread is working on.
struct CAPABILITY LockName {};
inline LockName block_lock;
inline LockName growth_lock;

struct Block;

// Does the work that is too slow for the block lock. See Note [Observers].
class Observer {
 public:
  // `sampled` is null, or a block that this thread has just been given.
  virtual void catch_up(Block* sampled) noexcept = 0;

 protected:
  ~Observer() = default;
};

class BlockLock {
 public:
  void tell_on_leaving(Observer& observer, Block* sampled = nullptr) REQUIRES(block_lock) {
    observer_ = &observer;
    if (sampled) sampled_ = sampled;
  }
  bool is_held() const { return spin_.is_held(); }

 private:
  friend class BlockGuard;

  void leave() { observer_ ? leave_and_tell() : spin_.unlock(); }
  [[gnu::noinline]] void leave_and_tell() {
    Observer* observer = std::exchange(observer_, nullptr);
    Block* sampled = std::exchange(sampled_, nullptr);
    spin_.unlock();
    observer->catch_up(sampled);
  }

  // Waiting threads keep reading the lock, so no other state shares its cache line.
  using Gap = std::array<char, 64>;
  [[maybe_unused]] Gap before_ = {};
  SpinLock spin_;
  Observer* observer_ = nullptr;
  Block* sampled_ = nullptr;
  [[maybe_unused]] Gap after_ = {};
};

class SCOPED_CAPABILITY BlockGuard {
 public:
  explicit BlockGuard(BlockLock& lock) ACQUIRE(block_lock) NO_LOCK_ANALYSIS : lock_(lock) {
    lock_.spin_.lock();
  }
  ~BlockGuard() RELEASE() NO_LOCK_ANALYSIS { lock_.leave(); }
  BlockGuard(const BlockGuard&) = delete;
  BlockGuard& operator=(const BlockGuard&) = delete;

 private:
  BlockLock& lock_;
};

class GrowthLock {
 public:
  // Runs `action` inside the lock, unless another thread has it. Since that never waits, the
  // caller may hold the block lock.
  template <class Action>
  bool run_if_free(Action&& action) NO_LOCK_ANALYSIS {
    const std::unique_lock held(mutex_, std::try_to_lock);
    if (!held) return false;
    const Inside inside;
    action();
    return true;
  }

 private:
  friend class GrowthGuard;
  std::mutex mutex_;
};

class SCOPED_CAPABILITY GrowthGuard {
 public:
  explicit GrowthGuard(GrowthLock& lock) ACQUIRE(growth_lock) EXCLUDES(block_lock) NO_LOCK_ANALYSIS
      : held_(lock.mutex_) {}
  ~GrowthGuard() RELEASE() NO_LOCK_ANALYSIS = default;
  GrowthGuard(const GrowthGuard&) = delete;
  GrowthGuard& operator=(const GrowthGuard&) = delete;

 private:
  std::lock_guard<std::mutex> held_;
  Inside inside_;
};

struct DeviceLocks {
  BlockLock blocks;
  GrowthLock growth;
};

}  // namespace tessalloc
