#include "torch_allocator.h"

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace tessalloc::torch_ext {
namespace {

[[noreturn]] void fail(tessalloc_status status, const std::string& message) {
  if (status == TESSALLOC_OUT_OF_MEMORY) C10_THROW_ERROR(OutOfMemoryError, message);
  C10_THROW_ERROR(Error, "Tessalloc: " + message);
}

[[noreturn, gnu::noinline]] void fail(tessalloc_status status) {
  fail(status, tessalloc_last_error());
}

void check(tessalloc_status status) {
  if (C10_UNLIKELY(status != TESSALLOC_OK)) fail(status);
}

// PyTorch never destroys the streams of its pools, whose ids are odd. The default stream's id is 0,
// and an external stream's is its handle (c10/cuda/CUDAStream.cpp, Note [StreamId assignment]).
tessalloc_stream describe(c10::cuda::CUDAStream stream) {
  const c10::StreamId id = stream.id();
  return {id == 0 ? nullptr : stream.stream(), stream.device_index(), static_cast<int>(id & 1)};
}

void copy_gauges(const tessalloc_gauge* from, c10::CachingAllocator::StatArray& to) {
  using c10::CachingAllocator::StatType;
  static_assert(static_cast<int>(StatType::AGGREGATE) == TESSALLOC_ALL &&
                static_cast<int>(StatType::SMALL_POOL) == TESSALLOC_SMALL &&
                static_cast<int>(StatType::LARGE_POOL) == TESSALLOC_LARGE);
  for (size_t pool = 0; pool < TESSALLOC_POOLS; ++pool) {
    to[pool] = {from[pool].current, from[pool].peak, from[pool].added, from[pool].removed};
  }
}

}  // namespace

TorchAllocator& TorchAllocator::instance() {
  static auto* const allocator = new TorchAllocator;
  return *allocator;
}

void TorchAllocator::set_core(tessalloc_allocator* core) {
  tessalloc_destroy(std::exchange(core_, core));
}

c10::DataPtr TorchAllocator::allocate(size_t bytes) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  void* pointer = allocate_on(bytes, describe(stream));
  return {pointer, pointer, &release, c10::Device(c10::kCUDA, stream.device_index())};
}

void* TorchAllocator::raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
  return allocate_on(bytes, {stream, c10::cuda::current_device(), 0});
}

inline void* TorchAllocator::allocate_on(size_t bytes, tessalloc_stream stream) {
  void* pointer = nullptr;
  const tessalloc_status status = tessalloc_allocate(core_, bytes, stream, &pointer);
  if (C10_UNLIKELY(status != TESSALLOC_OK)) {
    fail_allocation(status, bytes, static_cast<c10::DeviceIndex>(stream.device));
  }
  return pointer;
}

void TorchAllocator::fail_allocation(tessalloc_status status, size_t bytes,
                                     c10::DeviceIndex device) {
  const std::string message = tessalloc_last_error();  // before an observer can replace it
  if (status == TESSALLOC_OUT_OF_MEMORY) {
    std::unique_lock lock(mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) {
      const auto [available, total] = getMemoryInfo(device);
      observer(device, bytes, total, available);
    }
  }
  fail(status, message);
}

void TorchAllocator::release(void* pointer) { check(tessalloc_free(core_, pointer)); }

void* TorchAllocator::getBaseAllocation(void* pointer, size_t* size) {
  size_t bytes = 0;
  check(tessalloc_block_size(core_, pointer, &bytes));
  if (size) *size = bytes;
  return pointer;
}

void TorchAllocator::recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  // Tensors made from DLPack or a raw pointer are someone else's.
  if (data.get_deleter() != &release) return;
  check(tessalloc_record_stream(core_, data.get_context(), describe(stream)));
}

void TorchAllocator::emptyCache(c10::MempoolId_t) { check(tessalloc_empty_cache(core_)); }

double TorchAllocator::getMemoryFraction(c10::DeviceIndex device) {
  const std::lock_guard lock(mutex_);
  return fractions_.try_emplace(existing(device), 1.0).first->second;
}

void TorchAllocator::setMemoryFraction(double fraction, c10::DeviceIndex device) {
  TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
              ". Please set within [0, 1].");
  const auto total = static_cast<double>(getMemoryInfo(existing(device)).second);
  const std::lock_guard lock(mutex_);
  check(tessalloc_set_limit(core_, device,
                            fraction < 1 ? static_cast<size_t>(fraction * total) : SIZE_MAX));
  fractions_[device] = fraction;
}

void TorchAllocator::cacheInfo(c10::DeviceIndex device, size_t* largest_block) {
  size_t available = 0;
  check(tessalloc_largest_available(core_, device, &available));
  *largest_block = std::max(*largest_block, available);
}

void TorchAllocator::attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
  const std::lock_guard lock(mutex_);
  observers_.push_back(std::move(observer));
}

caching::DeviceStats TorchAllocator::getDeviceStats(c10::DeviceIndex device) {
  tessalloc_stats ours;
  check(tessalloc_get_stats(core_, existing(device), &ours, sizeof ours));
  caching::DeviceStats stats;
  copy_gauges(ours.allocated_blocks, stats.allocation);
  copy_gauges(ours.allocated_bytes, stats.allocated_bytes);
  copy_gauges(ours.active_blocks, stats.active);
  copy_gauges(ours.active_bytes, stats.active_bytes);
  copy_gauges(ours.requested_bytes, stats.requested_bytes);
  copy_gauges(ours.reserved_handles, stats.segment);
  copy_gauges(ours.reserved_bytes, stats.reserved_bytes);
  stats.num_ooms = ours.ooms;
  stats.num_sync_all_streams = ours.device_syncs;
  stats.num_device_alloc = ours.reserved_handles[TESSALLOC_ALL].added;
  stats.num_device_free = ours.reserved_handles[TESSALLOC_ALL].removed;
  stats.max_split_size = -1;  // no limit, as the stock allocator reports it
  return stats;
}

void TorchAllocator::resetAccumulatedStats(c10::DeviceIndex device) {
  check(tessalloc_reset_totals(core_, existing(device)));
}

void TorchAllocator::resetPeakStats(c10::DeviceIndex device) {
  check(tessalloc_reset_peaks(core_, existing(device)));
}

void TorchAllocator::copy_data(void* to, const void* from, size_t bytes) const {
  C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
}

void TorchAllocator::enablePeerAccess(c10::DeviceIndex accessor, c10::DeviceIndex owner) {
  const c10::cuda::CUDAGuard guard(accessor);
  const cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
  if (error == cudaErrorPeerAccessAlreadyEnabled) {
    static_cast<void>(cudaGetLastError());
  } else {
    C10_CUDA_CHECK(error);
  }
  check(tessalloc_allow_peer(core_, owner, accessor));
}

cudaError_t TorchAllocator::memcpyAsync(void* to, int to_device, const void* from, int from_device,
                                        size_t bytes, cudaStream_t stream, bool peer_access) {
  // Without peer access, only the peer call reaches mapped memory on another device.
  if (peer_access || to_device == from_device) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
  }
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
}

c10::DeviceIndex TorchAllocator::existing(c10::DeviceIndex device) const {
  TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ",
              static_cast<int>(device), ": there are ", device_count_.load(),
              " CUDA devices, or CUDA has not been initialised.");
  return device;
}

}  // namespace tessalloc::torch_ext
