#pragma once

#include "os/preload/capture_gate.h"

namespace tessalloc::os {

// The gate that every capture in this process passes; see Note [Capture gate]. Without the
// preloaded library, the first call links the wrappers in. Null if the system forbids that.
CaptureGate* watch_captures();

}  // namespace tessalloc::os
