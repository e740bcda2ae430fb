#pragma once

#include <mutex>

#include "tessalloc/platform.h"

namespace tessalloc::paddle_ext {

// One for each `Tag`. A loader's worker frees the tensors that it inherits, so a fork must not
// leave this locked by a thread that the child does not have.
template <class Tag>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  static std::once_flag once;
  std::call_once(once, [] {
    tessalloc_call_at_fork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  });
  return mutex;
}

}  // namespace tessalloc::paddle_ext
