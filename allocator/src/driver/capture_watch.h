#pragma once

#include "capture_gate.h"

namespace tessalloc {

// The gate that every capture in this process passes; see Note [Capture gate]. Without the
// preloaded library, the first call wraps the functions of the driver, which must be loaded.
// Null if the system forbids that.
CaptureGate* capture_gate();

}  // namespace tessalloc
