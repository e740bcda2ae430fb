// Refers to each of the adapter's functions that only a GPU build of Paddle has, so that the
// compiler names them from Paddle's own headers. test_cpu.py compiles it; it is never linked.
#include "paddle/phi/backends/gpu/cuda/cuda_graph.h"
#include "paddle/phi/backends/gpu/gpu_context.h"
#include "paddle/phi/core/memory/allocation/allocator_facade.h"
#include "paddle/phi/core/memory/allocation/cuda_allocator.h"
#include "paddle/phi/core/memory/allocation/stream_safe_cuda_allocator.h"
#include "paddle/phi/core/platform/device/gpu/gpu_info.h"

using namespace paddle::memory::allocation;

// What the adapter assumes of their layout.
static_assert(std::is_trivially_copyable_v<phi::GPUPlace> && sizeof(phi::GPUPlace) == 16);
static_assert(offsetof(phi::Place, device) == 0 && sizeof(phi::Place::device) == 1);
static_assert(offsetof(BadAlloc, err_str_) == sizeof(std::exception));

void use(StreamSafeCUDAAllocator& safe, CUDAAllocator& uncached, phi::GPUContext& context) {
  const phi::GPUPlace place(0);
  new StreamSafeCUDAAllocator(nullptr, place, nullptr, false);
  safe.StreamSafeCUDAAllocator::AllocateImpl(1);
  safe.StreamSafeCUDAAllocator::ReleaseImpl(place);
  uncached.CUDAAllocator::AllocateImpl(1);
  paddle::platform::RecordedGpuMalloc(nullptr, paddle::platform::RecordedGpuLimitSize(0), 0);
  paddle::platform::RecordedGpuFree(nullptr, 1, 0);
  AllocatorFacade::Instance().SetDefaultStream(place, safe.GetDefaultStream());
  context.SetCUDAStream(nullptr);
  phi::backends::gpu::CUDAGraph::BeginCapture(place, context.stream(), {});
}
