// Note [Release clock]
// A server ends no steps, and an idle process makes no calls at all. So a thread looks at the peaks
// at fixed times, and gives back what they no longer need. It acts only while the job ends no steps
// or epochs, because the job's own thread knows better when the device can be disturbed.
//
// Unlike that thread, it runs beside the job, so it keeps three further rules. It shuts the capture
// gate around its driver calls, so that no capture begins among them. It does not call a pool's own
// allocator, which may need Python's GIL while the job holds that and waits for our lock. And it
// leaves alone a device that has been reset, whose events no longer exist.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

namespace tessalloc {

// The thread of Note [Release clock]. It knows the time, and nothing of memory.
class ReleaseClock {
 public:
  // Each returns whether a release had to be put off. `retry` is then called at growing intervals,
  // until the next `look`.
  struct Work {
    std::function<bool()> look, retry;
  };

  explicit ReleaseClock(Work work) : work_(std::move(work)) {}
  ~ReleaseClock() { stop(); }
  ReleaseClock(const ReleaseClock&) = delete;
  ReleaseClock& operator=(const ReleaseClock&) = delete;

  // Call it at most once. It warns if the system refuses a thread.
  void start(double seconds_between_looks);
  // Waits for work that is under way.
  void stop();
  // As `stop`, but it gives up on a driver call that does not return.
  void stop_at_exit();

  bool is_running() const { return is_running_; }

 private:
  using Clock = std::chrono::steady_clock;

  void run(Clock::duration between_looks);
  // False once the clock is stopped.
  bool sleep_until(Clock::time_point time);

  const Work work_;
  std::atomic<bool> is_running_{false};
  std::mutex mutex_;  // guards the rest, and is never held during the work
  std::condition_variable changed_;
  bool is_stopped_ = false;
  std::thread thread_;
};

}  // namespace tessalloc
