// TorchAllocator's memory in lazy clones, on other devices and in other processes.
#include <c10/cuda/CUDAGuard.h>

#include <cstring>
#include <utility>

#include "torch_allocator.h"

namespace tessalloc::torch_ext {

#if TESSALLOC_HAS_STREAM_ORDERED_CLONES
void TorchAllocator::copy_data(void* to, const void* from, size_t bytes) const {
  C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                                 c10::cuda::getCurrentCUDAStream()));
}

// No block names the capture that made it, so a graph's own tensors are cloned at once.
std::optional<c10::AllocationStreamInfo> TorchAllocator::allocation_stream_info(
    const void* pointer) const {
  tessalloc_location at;
  if (tessalloc_locate(core, const_cast<void*>(pointer), &at, sizeof at) != TESSALLOC_OK) {
    return std::nullopt;
  }
  const auto device = static_cast<Device>(at.device);
  const c10::cuda::CUDAStream stream =
      at.stream ? c10::cuda::getStreamFromExternal(static_cast<cudaStream_t>(at.stream), device)
                : c10::cuda::getDefaultCUDAStream(device);
  return c10::AllocationStreamInfo{stream, 0, to_torch(at.pool) != Pool{0, 0}};
}
#else
void TorchAllocator::copy_data(void* to, const void* from, size_t bytes) const {
  C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
}
#endif

void TorchAllocator::enablePeerAccess(Device accessor, Device owner) {
  const c10::cuda::CUDAGuard guard(accessor);
  const cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
  if (error == cudaErrorPeerAccessAlreadyEnabled) {
    static_cast<void>(cudaGetLastError());
  } else {
    C10_CUDA_CHECK(error);
  }
  check(tessalloc_allow_peer(core, owner, accessor));
  const std::lock_guard lock(mutex_);
  peers_.emplace_back(accessor, owner);
  if (replaced_->initialized()) replaced_->enablePeerAccess(accessor, owner);  // for its imports
}

cudaError_t TorchAllocator::memcpyAsync(void* to, int to_device, const void* from, int from_device,
                                        size_t bytes, cudaStream_t stream, bool peer_access) {
  // Without peer access, only the peer call reaches mapped memory on another device.
  if (peer_access || to_device == from_device) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
  }
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
}

caching::ShareableHandle TorchAllocator::shareIpcHandle(void* pointer) {
  TESSALLOC_SINCE_2_16(if (restored_.holds(pointer)) return replaced_->shareIpcHandle(pointer);)
  void* plain = uncached_.owns(pointer) ? pointer : locate(pointer).plain_base;
  if (plain) {
    cudaIpcMemHandle_t handle;
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, plain));
    // PyTorch's own format, version 1, so that the receiver need not run on Tessalloc.
    return {static_cast<char*>(pointer) - static_cast<char*>(plain),
            std::string{1, 'c'} + std::string(handle.reserved, sizeof handle.reserved)};
  }
  tessalloc_ticket ticket;
  size_t offset = 0;
  check(tessalloc_export(core, pointer, &ticket, &offset));
  return {static_cast<ptrdiff_t>(offset),
          std::string(std::begin(ticket.bytes), std::end(ticket.bytes))};
}

caching::CUDAAllocator& TorchAllocator::started_stock() {
  const std::lock_guard lock(mutex_);
  if (!replaced_->initialized()) {
    replaced_->init(device_count_);
    for (const auto& [accessor, owner] : peers_) replaced_->enablePeerAccess(accessor, owner);
  }
  return *replaced_;
}

std::shared_ptr<void> TorchAllocator::getIpcDevPtr(std::string handle) {
  // PyTorch's allocator reads its own formats, and takes no memory to do so.
  if (!tessalloc_is_ticket(handle.data(), handle.size())) {
    return started_stock().getIpcDevPtr(std::move(handle));
  }
  tessalloc_ticket ticket;
  std::memcpy(&ticket, handle.data(), sizeof ticket);
  const Device device = c10::cuda::current_device();
  void* base = nullptr;
  check(tessalloc_import(core, device, &ticket, &base));
  // If closing fails, the mapping stays until a later close or the exit. A deleter cannot throw.
  return {base, [device](void* opened) { tessalloc_close_import(core, device, opened); }};
}

}  // namespace tessalloc::torch_ext
