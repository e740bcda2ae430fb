#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace tessalloc {

// For sections that never block. Unlocking is a plain store, which saves the cached path one of
// std::mutex's two atomic operations.
class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) contend();
  }
  void unlock() { held_.store(false, std::memory_order_release); }
  bool is_held() const { return held_.load(std::memory_order_relaxed); }

 private:
  [[gnu::noinline]] void contend() {
    constexpr unsigned kYields = 64;
    unsigned tries = 0;
    while (held_.load(std::memory_order_relaxed) ||
           held_.exchange(true, std::memory_order_acquire)) {
      // Yielding alone would starve a holder of lower priority.
      if (++tries < kYields) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace tessalloc
