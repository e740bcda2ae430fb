#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <exception>
#include <functional>
#include <iostream>
#include <utility>

#include "core.h"

namespace tessalloc::torch_ext {

// A source of segments, such as a MemPool's own allocator. No exception may cross the C API.
class PoolSource {
 public:
  using Allocate = std::function<void*(size_t)>;
  using Free = std::function<void(void*)>;

  // Makes the pool. The two functions live as long as it does.
  static void retain_pool(int device, tessalloc_pool pool, Allocate take, Free give_back) {
    std::unique_ptr<PoolSource> owned(new PoolSource(std::move(take), std::move(give_back)));
    const tessalloc_source source{&allocate, &free, &close, owned.get()};
    check(tessalloc_pool_retain(core, device, pool, &source));
    static_cast<void>(owned.release());
  }

  // What a source threw at this thread when it was last asked, if anything.
  static std::exception_ptr take_failure() { return std::exchange(failure(), nullptr); }

 private:
  PoolSource(Allocate take, Free give_back)
      : take_(std::move(take)), give_back_(std::move(give_back)) {}

  static std::exception_ptr& failure() {
    thread_local std::exception_ptr latest;
    return latest;
  }

  static void* allocate(void* self, size_t bytes) noexcept {
    void* pointer = nullptr;
    try {
      failure() = nullptr;
      // Or a cudaMalloc would break the capture that it is for.
      const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      pointer = static_cast<PoolSource*>(self)->take_(bytes);
    } catch (...) {
      failure() = std::current_exception();
    }
    // It is asked again once there is room, and no later launch must be blamed for this.
    if (!pointer) static_cast<void>(cudaGetLastError());
    return pointer;
  }

  static void free(void* self, void* pointer) noexcept {
    try {
      static_cast<PoolSource*>(self)->give_back_(pointer);
    } catch (const std::exception& error) {
      std::cerr << std::string("tessalloc: warning: a MemPool's allocator failed to free: ") +
                       error.what() + '\n';
    }
  }

  static void close(void* self) noexcept { delete static_cast<PoolSource*>(self); }

  Allocate take_;
  Free give_back_;
};

}  // namespace tessalloc::torch_ext
