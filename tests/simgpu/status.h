#pragma once

namespace simgpu {

// The runtime and the driver give these the same numbers.
enum Status : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kPeerAlreadyEnabled = 704,
  kNotSupported = 801,
  kIllegalInCapture = 900,
  kUnknown = 999,
};

}  // namespace simgpu
