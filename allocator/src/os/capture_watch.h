#pragma once

#include "os/preload/capture_gate.h"
#include "os/preload/retry.h"

namespace tessalloc::os {

// See Note [Capture gate].
struct CaptureWatch {
  CaptureGate* gate = nullptr;
  bool sees_all = false;  // whether every capture in this process passes it
};

// Without the preloaded library, the first call links the wrappers in. The driver must be loaded.
CaptureWatch watch_captures();

// The preloaded library then calls both, and the wrappers that are linked in the second.
void serve_wrappers(MakeRoom make_room, ExplainIpc explain_ipc);

}  // namespace tessalloc::os
