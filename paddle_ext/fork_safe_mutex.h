#pragma once

#include <pthread.h>

#include <mutex>

namespace tessalloc::paddle_ext {

// One for each `Tag`. A loader's worker frees the tensors that it inherits, so a fork must not
// leave this locked by a thread that the child does not have.
template <class Tag>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace tessalloc::paddle_ext
