// A jemalloc that can be loaded into a running process, and leaves its malloc alone.
#pragma once

#include <cstddef>

extern "C" {

// Aligned to 64 bytes, or null.
void* tessalloc_late_allocate(size_t bytes);
void tessalloc_late_free(void* block);
bool tessalloc_late_owns(const void* pointer);

// From now on, the C library's malloc gives its free pages back whenever the process falls idle.
void tessalloc_late_trim_when_idle();
}
