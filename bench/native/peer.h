// One of the allocators that are compared, behind c10's interface. A process opens only one.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>
#include <dlfcn.h>

#include <memory>
#include <string>

#include "tessalloc/tessalloc.h"

// A function of Tessalloc, its shim, RMM or the simulated GPU, or null where that is not loaded.
#define LOADED(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_DEFAULT, #name))

namespace bench {

class Peer {
 public:
  virtual ~Peer() = default;
  // On the current stream. Throws if the request does not fit.
  virtual c10::DataPtr allocate(size_t bytes) = 0;
  virtual size_t peak_reserved() = 0;

  tessalloc_allocator* core = nullptr;  // if it is Tessalloc
};

// `limit` is what it may reserve, or 0 for the whole device. The caller has chosen among
// PyTorch's own with PYTORCH_ALLOC_CONF.
std::unique_ptr<Peer> open_peer(const std::string& name, size_t limit);
extern "C" [[gnu::visibility("default")]] Peer* new_rmm_peer(size_t limit);

// One of 64 streams; 0 is the default one.
c10::cuda::CUDAStream stream(uint64_t number);
void use_stream(uint64_t number);

}  // namespace bench
