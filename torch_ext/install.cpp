#include "install.h"

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <limits>

#include "torch_allocator.h"

using tessalloc::torch_ext::TorchAllocator;

int tessalloc_torch_install(tessalloc_allocator* core) {
  if (c10::cuda::CUDACachingAllocator::get()->initialized()) return 0;
  TorchAllocator* allocator = &TorchAllocator::instance();
  allocator->set_core(core);
  torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({allocator, [](auto*) {}});
  // torch.accelerator reads this table, which changeCurrentAllocator leaves alone.
  c10::SetAllocator(c10::kCUDA, allocator, std::numeric_limits<uint8_t>::max());
  return 1;
}

tessalloc_allocator* tessalloc_torch_core() { return tessalloc::torch_ext::core; }
