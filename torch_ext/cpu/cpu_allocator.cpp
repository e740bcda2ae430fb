// Serves PyTorch's CPU tensors from jemalloc where it is too late to preload it. It is a shim of
// its own, which needs no CUDA and so little of c10 that it fits any torch 2.
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "late.h"
#include "versions.h"

namespace {

void release(void* block) {
  if (!block) return;
  c10::profiledCPUMemoryReporter().Delete(block);
  tessalloc_late_free(block);
}

// oneDNN frees through whichever allocator is current, though an earlier one served it.
void release_any(void* block) {
  if (tessalloc_late_owns(block)) return release(block);
  c10::GetDefaultCPUAllocator()->raw_deallocate(block);
}

c10::DataPtr acquire(size_t bytes) {
  void* block = bytes ? tessalloc_late_allocate(bytes) : nullptr;
  // It has the words for a refusal that programs look for.
  if (!block) return c10::GetDefaultCPUAllocator()->allocate(bytes);
  c10::profiledCPUMemoryReporter().New(block, bytes);
  return {block, block, &release, c10::Device(c10::kCPU)};
}

struct CpuAllocator final : c10::Allocator {
#if TESSALLOC_HAS_CONST_ALLOCATE
  c10::DataPtr allocate(size_t bytes) const override { return acquire(bytes); }
#else
  c10::DataPtr allocate(size_t bytes) override { return acquire(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
#endif
  c10::DeleterFnPtr raw_deleter() const override { return &release_any; }
};

}  // namespace

// Leaves another library's allocator in place.
extern "C" [[gnu::visibility("default")]] void tessalloc_torch_cpu_install() {
  if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;
  static auto* const allocator = new CpuAllocator;  // tensors outlive static objects
  c10::SetCPUAllocator(allocator);
}
