#pragma once

#include <string>

#include "device/device.h"

namespace tessalloc {

// Counts a refusal and explains it. `cause` may be empty. Called outside both locks.
[[noreturn]] void throw_out_of_memory(Device& device, size_t bytes, const std::string& cause);

}  // namespace tessalloc
