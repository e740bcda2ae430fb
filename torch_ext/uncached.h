#pragma once

#include <c10/cuda/CUDAException.h>

#include <mutex>
#include <unordered_set>

#include "core.h"

namespace tessalloc::torch_ext {

// Memory straight from cudaMalloc, while the cache is turned off for a memory checker's sake.
class Uncached {
 public:
  void* allocate(size_t bytes) {
    if (bytes == 0) return nullptr;
    void* pointer = nullptr;
    if (cudaMalloc(&pointer, bytes) != cudaSuccess) {
      static_cast<void>(cudaGetLastError());
      check(tessalloc_empty_cache(core));
      C10_CUDA_CHECK(cudaMalloc(&pointer, bytes));
    }
    const std::lock_guard lock(mutex_);
    live_.insert(pointer);
    return pointer;
  }

  bool owns(void* pointer) {
    const std::lock_guard lock(mutex_);
    return live_.count(pointer) != 0;
  }

  void free(void* pointer) {
    {
      const std::lock_guard lock(mutex_);
      live_.erase(pointer);
    }
    C10_CUDA_CHECK(cudaFree(pointer));
  }

 private:
  std::mutex mutex_;
  std::unordered_set<void*> live_;
};

}  // namespace tessalloc::torch_ext
