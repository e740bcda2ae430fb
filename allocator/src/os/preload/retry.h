// Between libtessalloc and the preloaded libtessalloc_retry, neither of which needs the other.
#pragma once

#include <cstddef>

namespace tessalloc {

class CaptureGate;

constexpr int kCurrentDevice = -1;

// True if it gave memory back, so that another try may succeed.
using MakeRoom = bool (*)(int device, size_t bytes) noexcept;

// Is told of an address for which cuIpcGetMemHandle has failed.
using ExplainIpc = void (*)(void* address) noexcept;

}  // namespace tessalloc

extern "C" __attribute__((visibility("default"))) void tessalloc_retry_with(
    tessalloc::MakeRoom helper, tessalloc::ExplainIpc explain);
extern "C" __attribute__((visibility("default"))) tessalloc::CaptureGate* tessalloc_capture_gate();
