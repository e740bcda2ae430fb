// Turns C++ failures into the C API's statuses.
#pragma once

#include <algorithm>
#include <cstring>

#include "support/error.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

// Keeps the exception in flight for tessalloc_last_error.
tessalloc_status report_current_exception() noexcept;

template <class Action>
tessalloc_status guarded(Action&& action) noexcept {
  try {
    action();
    return TESSALLOC_OK;
  } catch (...) {
    return report_current_exception();
  }
}

[[noreturn]] void reject_null(const char* name);

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) reject_null(name);
  return *pointer;
}

// The caller's struct may be older and shorter than ours, or newer and longer.
template <class T>
void copy_out(const T& ours, T& out, size_t out_size) {
  std::memset(&out, 0, out_size);
  std::memcpy(&out, &ours, std::min(out_size, sizeof ours));
}

}  // namespace tessalloc
