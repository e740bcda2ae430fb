// The parts of PyTorch's allocator interface that only C++ can reach.
#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/version.h>

namespace caching = c10::cuda::CUDACachingAllocator;

extern "C" {

size_t largest_block() {
  size_t largest = 0;
  caching::cacheInfo(0, &largest);
  return largest;
}

size_t expandable_bytes() {
  size_t total = 0;
  for (const auto& segment : caching::getExpandableSegmentSizes(0)) total += segment.total_size;
  return total;
}

void* base_allocation(void* pointer, size_t* size) {
  return caching::getBaseAllocation(pointer, size);
}

// Asks for a workspace as a cuDNN convolution does.
int probe_convolution_gets_workspace(size_t bytes) {
  try {
    return caching::get()->allocate(bytes).get() != nullptr;
  } catch (const c10::OutOfMemoryError&) {
    return 0;
  }
}

void attach_tracker(void (*track)(int action, size_t address, size_t size)) {
  caching::attachAllocatorTraceTracker([track](const caching::TraceEntry& entry) {
    track(entry.action_, entry.addr_, entry.size_);
  });
}

void set_settings(const char* text) { c10::CachingAllocator::setAllocatorSettings(text); }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
int is_capture_context(int device) {
  return caching::isCaptureContext(static_cast<c10::DeviceIndex>(device));
}
#endif

}  // extern "C"
