// Every difference between the supported versions of torch. Virtual functions come and go in the
// middle of the table, so the shim is compiled against the very torch that loads it.
#pragma once

#include <torch/version.h>

#if TORCH_VERSION_MAJOR != 2 || TORCH_VERSION_MINOR < 10 || TORCH_VERSION_MINOR > 11
#error "Tessalloc supports torch 2.10 and 2.11"
#endif

#if TORCH_VERSION_MINOR >= 11
#define TESSALLOC_SINCE_2_11(...) __VA_ARGS__
#define TESSALLOC_POOL_ALLOCATOR std::shared_ptr<CUDAAllocator>
#else
#define TESSALLOC_SINCE_2_11(...)
#define TESSALLOC_POOL_ALLOCATOR CUDAAllocator*
#endif
