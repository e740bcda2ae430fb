#pragma once

#include <cstdint>
#include <vector>

namespace tessalloc::os {

// Whether no other thread of this process can give the GPU work until the caller wakes it. The
// caller vouches for those in `shut_out`, by their kernel ids. Each of the others must have been
// started by NVIDIA's driver or by jemalloc, or be asleep in a wait without a time limit that only
// a thread of this process can end.
bool other_threads_are_stopped(const std::vector<uint64_t>& shut_out);

}  // namespace tessalloc::os
