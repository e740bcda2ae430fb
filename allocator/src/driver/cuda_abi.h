// The few CUDA driver types and values in use, so that the core builds without a toolkit and one
// build serves every driver. tests/core/cuda_abi_test.cpp holds them against cuda.h.
#pragma once

#include <array>
#include <cstdint>

namespace tessalloc::cuda {

using Result = int;
using Context = void*;
using DevicePointer = unsigned long long;  // NOLINT(google-runtime-int): as in cuda.h

constexpr Result kSuccess = 0;
constexpr Result kOutOfMemory = 2;
constexpr Result kNotReady = 600;
constexpr Result kImplicitCapture = 906;

constexpr int kIntegratedAttribute = 18;
constexpr int kVirtualMemoryAttribute = 102;
constexpr int kMinimumGranularity = 0;
constexpr int kNotCapturing = 0;
constexpr unsigned kEventWithoutTiming = 2;

struct Location {
  int type = 1;  // a device
  int id = 0;
};

struct AllocationProperties {
  int type = 1;  // pinned
  int handle_types = 0;
  Location location;
  void* win32_metadata = nullptr;
  std::array<uint8_t, 8> flags = {};
};

struct Access {
  Location location;
  int flags = 3;  // read and write
};

}  // namespace tessalloc::cuda
