// Note [The pluggable route]
// Where no shim can be had, Python makes one of PyTorch's CUDAPluggableAllocator objects. Its hooks
// are too few: it throws when cuDNN asks for the largest block, opens no mapped memory to a peer,
// cannot tell an external stream from its own, and loses count of empty requests. A subclass would
// need the headers. So that one object gets a copy of its virtual table, with some methods
// replaced. Each is found by its mangled name, which spells out its parameters, so a torch that has
// changed one is refused before anything is touched.
//
// These are what Python calls through ctypes, beside those of torch_ext/offload.h.
#pragma once

#include <cstddef>

#include "tessalloc/tessalloc.h"

extern "C" {

// Looks for all that it needs among the dependencies of this loaded library, and changes nothing.
// Returns the name of a function that is missing, or null.
TESSALLOC_API const char* tessalloc_pluggable_link(const char* torch_library);
TESSALLOC_API int tessalloc_pluggable_serves_graphs();
// Gives graphs expandable segments, in place of memory that cudaIpcGetMemHandle can share.
TESSALLOC_API void tessalloc_pluggable_map_graphs();

// The hooks of CUDAPluggableAllocator.
TESSALLOC_API void* tessalloc_pluggable_allocate(size_t bytes, int device, void* stream);
TESSALLOC_API void tessalloc_pluggable_free(void* pointer, size_t bytes, int device, void* stream);
TESSALLOC_API void tessalloc_pluggable_empty_cache();

// Completes PyTorch's current allocator, which must have been made with those hooks.
TESSALLOC_API tessalloc_status tessalloc_pluggable_adopt();
// False once the program has switched to an allocator of its own.
TESSALLOC_API int tessalloc_pluggable_is_current();

// Takes over a core in place of one that has served nothing. Returns 0 once CUDA is in use.
TESSALLOC_API int tessalloc_pluggable_set_core(tessalloc_allocator* fresh);
TESSALLOC_API tessalloc_allocator* tessalloc_torch_core();

// Where this torch keeps what offloading reads. Python measures it, in bytes from an object's
// start.
struct tessalloc_torch_layout {
  const void* plain_tensor_table;  // the virtual table of a TensorImpl that is of no subclass
  size_t weak_count;
  size_t storage_in_tensor, wrapper_in_tensor;
  size_t data_in_storage, wrapper_in_storage;  // the second is 0 if a storage knows no wrapper
  size_t wrappers_keep_their_reference;        // even when only C++ holds their object
};
// Returns 0 if this torch lacks something else that offloading needs.
TESSALLOC_API int tessalloc_pluggable_describe_layout(const tessalloc_torch_layout* layout);
}
