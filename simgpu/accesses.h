// The bytes that a piece of work reads or writes.
#pragma once

#include <cstdint>
#include <vector>

#include "memory.h"

namespace simgpu {

struct Dimension {
  size_t size = 0;
  size_t stride = 0;  // in bytes
};

struct Access {
  Range addresses;  // from the first byte to the last
  std::vector<Range> physical;
  bool writes = false;
  uint64_t times_mapped = 0;  // when it was captured
  // A view with gaps touches only `run` bytes at each index of these dimensions.
  std::vector<Dimension> repeats = {};
  size_t run = 0;
};

// The access of a tensor that has at least one element.
Access strided_access(uintptr_t begin, size_t item_size, std::vector<Dimension> dimensions,
                      bool writes);

// Whether they share a physical byte that one of them writes.
bool conflict(const Access& a, const Access& b);
bool touches(const Access& access, Range addresses);

}  // namespace simgpu
