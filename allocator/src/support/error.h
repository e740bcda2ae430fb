#pragma once

#include <stdexcept>
#include <string>

#include "support/annotations.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

class Error : public std::runtime_error {
 public:
  Error(tessalloc_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  tessalloc_status status() const { return status_; }

 private:
  tessalloc_status status_;
};

// The driver lacks the memory for a call, and may have it once the device's work has ended.
class DriverShortage : public Error {
 public:
  explicit DriverShortage(const std::string& message) : Error(TESSALLOC_OUT_OF_MEMORY, message) {}
};

// For clean-up whose failure leaves a consistent state that a later call picks up.
template <class Action>
bool succeeds(Action&& action) NO_LOCK_ANALYSIS {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace tessalloc
