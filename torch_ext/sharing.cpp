// TorchAllocator's memory on other devices and in other processes.
#include <c10/cuda/CUDAGuard.h>

#include <cstring>
#include <utility>

#include "torch_allocator.h"

namespace tessalloc::torch_ext {

void TorchAllocator::copy_data(void* to, const void* from, size_t bytes) const {
  C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
}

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

std::shared_ptr<void> TorchAllocator::getIpcDevPtr(std::string handle) {
  if (!tessalloc_is_ticket(handle.data(), handle.size())) {
    // PyTorch's allocator reads its own formats, and takes no memory to do so.
    std::unique_lock lock(mutex_);
    if (!replaced_->initialized()) {
      replaced_->init(device_count_);
      for (const auto& [accessor, owner] : peers_) replaced_->enablePeerAccess(accessor, owner);
    }
    lock.unlock();
    return replaced_->getIpcDevPtr(std::move(handle));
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
