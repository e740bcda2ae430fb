#include "release_clock.h"

#include <algorithm>
#include <exception>
#include <string>
#include <system_error>

#include "os/this_process.h"
#include "support/reentry.h"
#include "support/warning.h"

namespace tessalloc {
namespace {

constexpr std::chrono::milliseconds kShortestPause{1};
constexpr std::chrono::seconds kPatienceAtExit{2};

// A failure leaves the tables consistent, and the job meets its cause in a call of its own.
bool is_put_off(const std::function<bool()>& work) {
  try {
    return work();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void ReleaseClock::start(double seconds_between_looks) {
  const auto between_looks = std::max<Clock::duration>(
      kShortestPause, std::chrono::duration_cast<Clock::duration>(
                          std::chrono::duration<double>(seconds_between_looks)));
  std::unique_lock lock(mutex_);
  if (is_stopped_) return;
  try {
    thread_ = std::thread([this, between_looks] { run(between_looks); });
  } catch (const std::system_error& error) {
    return warn(std::string("cannot start a thread, so only steps and epochs release memory: ") +
                error.what() + ". Set release_after:off to silence this.");
  }
  changed_.wait(lock, [&] { return is_running_.load(); });
}

void ReleaseClock::stop() {
  std::thread ending;
  {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
    ending = std::move(thread_);
  }
  changed_.notify_all();
  if (ending.joinable()) ending.join();
}

void ReleaseClock::stop_at_exit() {
  {
    std::unique_lock lock(mutex_);
    is_stopped_ = true;
    changed_.notify_all();
    if (!changed_.wait_for(lock, kPatienceAtExit, [&] { return !is_running_; })) return;
  }
  stop();
}

void ReleaseClock::run(Clock::duration between_looks) {
  os::block_signals_in_this_thread();
  os::name_this_thread("tessalloc-clock");
  const Inside inside;
  const auto publish = [&](bool is_running) {
    const std::lock_guard lock(mutex_);
    is_running_ = is_running;
    changed_.notify_all();
  };
  publish(true);
  // Each look is timed from the last, so that a process that was suspended makes up for none.
  for (auto next_look = Clock::now() + between_looks; sleep_until(next_look);) {
    next_look = Clock::now() + between_looks;
    bool put_off = is_put_off(work_.look);
    for (auto pause = kShortestPause; put_off && Clock::now() + pause < next_look; pause *= 2) {
      put_off = sleep_until(Clock::now() + pause) && is_put_off(work_.retry);
    }
  }
  publish(false);
}

bool ReleaseClock::sleep_until(Clock::time_point time) {
  std::unique_lock lock(mutex_);
  return !changed_.wait_until(lock, time, [&] { return is_stopped_; });
}

}  // namespace tessalloc
