#pragma once

#include <exception>
#include <stdexcept>
#include <string>

#include "tessalloc/tessalloc.h"

namespace tessalloc::paddle_ext {

// Any error but a lack of memory. Python sees a RuntimeError.
struct Failure : std::runtime_error {
  explicit Failure(const std::string& cause) : std::runtime_error("Tessalloc: " + cause) {}
};

inline void check(tessalloc_status status) {
  if (status != TESSALLOC_OK) throw Failure(tessalloc_last_error());
}

// Paddle's BadAlloc.
bool is_bad_alloc(const std::exception& error);

// Gives one this message in the place of its own. It must stay a BadAlloc, which
// Paddle catches to wait for other threads' frees.
void explain(std::exception& error, const std::string& explanation);

}  // namespace tessalloc::paddle_ext
