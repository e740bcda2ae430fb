#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "os/this_process.h"
#include "support/error.h"
#include "support/mutex.h"
#include "support/reentry.h"

namespace tessalloc {

// Gives a time limit to a call that has none, by making it on another thread.
class BackgroundCall {
 public:
  // A call that is late goes on, so it must own all that it uses. Until it has ended, further ones
  // are not made. What a call throws in time is thrown here.
  bool ends_within(std::chrono::milliseconds patience, std::function<void()> call) {
    if (is_any_late()) return false;
    const auto task = std::make_shared<std::packaged_task<void()>>(std::move(call));
    std::shared_future<void> end = task->get_future();
    try {
      std::thread([task] {
        os::block_signals_in_this_thread();
        const Inside inside;
        (*task)();
      }).detach();
    } catch (const std::system_error&) {
      return false;
    }
    if (end.wait_for(patience) == std::future_status::ready) {
      try {
        end.get();
      } catch (const Error& error) {
        throw Error(error.status(), error.what());  // a copy that the other thread does not share
      }
      return true;
    }
    const MutexGuard guard(mutex_);
    late_ = std::move(end);
    return false;
  }

  bool is_any_late(std::chrono::milliseconds patience = {}) {
    const MutexGuard guard(mutex_);
    return late_.valid() && late_.wait_for(patience) != std::future_status::ready;
  }

 private:
  Mutex mutex_;
  std::shared_future<void> late_ GUARDED_BY(mutex_);
};

}  // namespace tessalloc
