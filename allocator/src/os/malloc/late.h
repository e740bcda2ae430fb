// A jemalloc that can be loaded into a running process, and leaves its malloc alone.
#pragma once

#include <cstddef>

extern "C" {

// Aligned to 64 bytes, or null.
void* tessalloc_late_allocate(size_t bytes);
void tessalloc_late_free(void* block);
bool tessalloc_late_owns(const void* pointer);

// For a framework with no hook, whose library calls these two in place of the C library's. The
// first serves only the calls of the one exported function that has been named, and passes others
// on.
bool tessalloc_late_serve_caller(const void* function);
int tessalloc_late_posix_memalign(void** out, size_t alignment, size_t bytes);
void tessalloc_late_free_any(void* block);

// From now on, the C library's malloc gives its free pages back whenever the process falls idle.
void tessalloc_late_trim_when_idle();
}
