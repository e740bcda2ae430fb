// What Python calls, through ctypes. With no binding library in it, one build of the shim serves
// every Python, and need not match the pybind11 that torch was built with.
#pragma once

#include "tessalloc/tessalloc.h"

extern "C" {

// Makes `core` serve PyTorch, and owns it from then on. Returns 0 and does nothing if the current
// allocator is already in use. With `pinned` it also serves pinned host memory. `maps` is 0 if the
// core was made with segments:plain.
TESSALLOC_API int tessalloc_torch_install(tessalloc_allocator* core, int pinned = 1, int maps = 1);

// PyTorch's settings as text, with the state of expandable_segments. Valid until the next call.
TESSALLOC_API const char* tessalloc_torch_settings();

// Null until installed.
TESSALLOC_API tessalloc_allocator* tessalloc_torch_core();
}
