#pragma once

#include <c10/cuda/CUDAException.h>

#include <exception>
#include <iostream>
#include <utility>

#include "core.h"

namespace tessalloc::torch_ext {

// A MemPool's own allocator, as a source of segments. No exception may cross the C API.
class PoolSource {
 public:
  static void retain_pool(c10::DeviceIndex device, c10::MempoolId_t pool, PoolAllocator allocator) {
    std::unique_ptr<PoolSource> owned(new PoolSource(std::move(allocator)));
    const tessalloc_source source{&allocate, &free, &close, owned.get()};
    check(tessalloc_pool_retain(core, device, to_core(pool), &source));
    static_cast<void>(owned.release());
  }

  // What a source threw at this thread when it was last asked, if anything.
  static std::exception_ptr take_failure() { return std::exchange(failure(), nullptr); }

 private:
  explicit PoolSource(PoolAllocator allocator) : allocator_(std::move(allocator)) {}

  static std::exception_ptr& failure() {
    thread_local std::exception_ptr latest;
    return latest;
  }

  static void* allocate(void* self, size_t bytes) noexcept {
    void* pointer = nullptr;
    try {
      failure() = nullptr;
      pointer = static_cast<PoolSource*>(self)->allocator_->raw_alloc(bytes);
    } catch (...) {
      failure() = std::current_exception();
    }
    // It is asked again once there is room, and no later launch must be blamed for this.
    if (!pointer) static_cast<void>(cudaGetLastError());
    return pointer;
  }

  static void free(void* self, void* pointer) noexcept {
    try {
      static_cast<PoolSource*>(self)->allocator_->raw_delete(pointer);
    } catch (const std::exception& error) {
      std::cerr << std::string("tessalloc: warning: a MemPool's allocator failed to free: ") +
                       error.what() + '\n';
    }
  }

  static void close(void* self) noexcept { delete static_cast<PoolSource*>(self); }

  PoolAllocator allocator_;
};

}  // namespace tessalloc::torch_ext
