#pragma once

#include <cstddef>
#include <string>

#include "tessalloc/host.h"

namespace tessalloc {

// How much more this process may lock into RAM, and stay clear of the machine's limit and of those
// of its control groups. `root` is where /proc and /sys are.
size_t host_memory_to_spare(const std::string& root = "");

tessalloc_host_memory host_memory(const std::string& root = "");

}  // namespace tessalloc
