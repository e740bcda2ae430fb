#include "install.h"

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/env.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <limits>

#include "pinned.h"
#include "torch_allocator.h"

using tessalloc::torch_ext::TorchAllocator;

namespace {

// PyTorch reads its settings when they are first needed, and asserts that a `backend` among them
// names the current allocator. So they are read while that still holds.
void read_backend_setting() {
  for (const char* name : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
    if (c10::utils::get_env(name).value_or("").find("backend") == std::string::npos) continue;
    try {
      c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
      c10::cuda::CUDACachingAllocator::CUDAAllocatorConfig::instance();
    } catch (const c10::Error&) {
      return;  // PyTorch raises it again at the first use of CUDA
    }
  }
}

}  // namespace

int tessalloc_torch_install(tessalloc_allocator* core, int pinned, int maps) {
  if (c10::cuda::CUDACachingAllocator::get()->initialized()) return 0;
  if (tessalloc::torch_ext::has_served_pinned_memory()) return 0;
  read_backend_setting();
  TorchAllocator* allocator = &TorchAllocator::instance();
  allocator->set_core(core, maps != 0);
  allocator->watch_settings();
  torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({allocator, [](auto*) {}});
  // torch.accelerator reads this table, which changeCurrentAllocator leaves alone.
  c10::SetAllocator(c10::kCUDA, allocator, std::numeric_limits<uint8_t>::max());
  tessalloc::torch_ext::serve_pinned_memory(pinned != 0);
  return 1;
}

const char* tessalloc_torch_settings() {
  thread_local std::string text;
  text = TorchAllocator::instance().settings_text();
  return text.c_str();  // NOLINT(clang-analyzer-cplusplus.InnerPointer): it is thread-local
}

tessalloc_allocator* tessalloc_torch_core() { return tessalloc::torch_ext::core; }
