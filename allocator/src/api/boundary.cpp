#include "api/boundary.h"

#include <array>
#include <cstdio>
#include <exception>
#include <string>

#include "insight/refusal_log.h"

namespace tessalloc {
namespace {

// Fixed, so that reporting cannot itself fail, even while the thread is ending.
thread_local std::array<char, 2048> last_error = {};
thread_local tessalloc_situation last_refusal = {};

tessalloc_status keep(tessalloc_status status, const char* message) {
  static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s", message));
  return status;
}

}  // namespace

tessalloc_status report_current_exception() noexcept {
  last_refusal = {};
  try {
    throw;
  } catch (const Refused& error) {
    last_refusal = error.figures();
    return keep(error.status(), error.what());
  } catch (const Error& error) {
    return keep(error.status(), error.what());
  } catch (const std::exception& error) {
    return keep(TESSALLOC_HOST_ERROR, error.what());
  }
}

void reject_null(const char* name) {
  throw Error(TESSALLOC_INVALID_ARGUMENT, std::string(name) + " is null");
}

}  // namespace tessalloc

const char* tessalloc_last_error() { return tessalloc::last_error.data(); }

const tessalloc_situation* tessalloc_last_refusal() { return &tessalloc::last_refusal; }
