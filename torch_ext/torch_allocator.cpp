#include "torch_allocator.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <new>
#include <utility>

#include "pool_source.h"

namespace tessalloc::torch_ext {
namespace {

using c10::impl::GPUTrace;
using caching::CUDAAllocatorConfig;

void add_gauges(const tessalloc_gauge* from, c10::CachingAllocator::StatArray& to) {
  using c10::CachingAllocator::StatType;
  static_assert(static_cast<int>(StatType::AGGREGATE) == TESSALLOC_ALL &&
                static_cast<int>(StatType::SMALL_POOL) == TESSALLOC_SMALL &&
                static_cast<int>(StatType::LARGE_POOL) == TESSALLOC_LARGE);
  for (size_t pool = 0; pool < TESSALLOC_POOLS; ++pool) {
    add_to(to[pool], {from[pool].current, from[pool].peak, from[pool].added, from[pool].removed});
  }
}

size_t level(const tessalloc_gauge* gauges) {
  return static_cast<size_t>(gauges[TESSALLOC_ALL].current);
}

c10::Device cuda(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

// Asked without starting the device's context.
size_t total_bytes(int device) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  return properties.totalGlobalMem;
}

// Whether the profiler or the CUDA sanitizer is listening.
bool is_traced() { return c10::memoryProfilingEnabled() || GPUTrace::get_trace(); }

void report_to_profiler(void* pointer, const tessalloc_location& location, int sign) {
  const tessalloc_stats stats = stats_of(location.device);
  c10::reportMemoryUsageToProfiler(pointer, sign * static_cast<int64_t>(location.bytes),
                                   level(stats.allocated_bytes), level(stats.reserved_bytes),
                                   cuda(location.device));
}

}  // namespace

TorchAllocator& TorchAllocator::instance() {
  static auto* const allocator = new TorchAllocator;
  return *allocator;
}

void TorchAllocator::set_core(tessalloc_allocator* fresh, bool maps) {
  tessalloc_destroy(std::exchange(core, fresh));
  maps_ = maps;
  observing_ = !history_.active();  // so that they are set
  update_hooks();
}

void TorchAllocator::update_hooks() {
  const std::lock_guard lock(mutex_);
  const bool active = history_.active();
  if (std::exchange(observing_, active) == active) return;
  const auto observe = [](void*, const tessalloc_change* change) {
    instance().history_.observe(*change);
  };
  const tessalloc_hooks hooks{observing_ ? +observe : nullptr, [](void*) { instance().on_miss(); },
                              nullptr, nullptr};
  check(tessalloc_set_hooks(core, &hooks));
}

void TorchAllocator::on_miss() noexcept {
  try {
    // This is how tensors that other processes have finished with come back.
    auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
    for (const std::string& name : registry->Keys()) registry->Create(name)->Execute();
    PlainMemory::before_growth();

    // These two settings can be changed at any time, and nobody is told.
    double fraction = 1;
    TESSALLOC_SINCE_2_12(if (CUDAAllocatorConfig::throw_on_cudamalloc_oom()) {
      fraction = CUDAAllocatorConfig::per_process_memory_fraction();
    })
    const std::lock_guard lock(mutex_);
    if (std::exchange(rejection_fraction_, fraction) == fraction) return;
    for (int device = 0; device < device_count_; ++device) apply_limit(static_cast<Device>(device));
  } catch (const std::exception& error) {
    std::cerr << std::string("tessalloc: warning: before growing: ") + error.what() + '\n';
  }
}

void TorchAllocator::apply_limit(Device device) {
  const double fraction =
      std::min(fractions_.try_emplace(device, 1.0).first->second, rejection_fraction_);
  const auto total = static_cast<double>(total_bytes(device));
  check(tessalloc_set_limit(core, device,
                            fraction < 1 ? static_cast<size_t>(fraction * total) : SIZE_MAX));
}

// The child of a fork frees what it inherits, and must wait for no thread that it lacks. The
// history's lock cannot be held across a fork, as a tracker may want the GIL, and gathering or
// destroying a stack takes a lock of PyTorch's. So the child leaves the old history untouched,
// and the plain twins too, whose lock is held across driver calls.
void TorchAllocator::prepare_for_forks() {
  tessalloc_call_at_fork([] { instance().routes_.lock(); }, [] { instance().routes_.unlock(); },
                         [] {
                           instance().routes_.unlock();
                           new (&instance().history_) History;
                           new (&instance().plain_) PlainMemory;
                         });
}

void TorchAllocator::init(int device_count) {
  if (device_count_.exchange(device_count) > 0) return;
  prepare_for_forks();
  read_settings();
  never_cache_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  if (const double fraction = CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1) {
    for (int device = 0; device < device_count; ++device) {
      setMemoryFraction(fraction, static_cast<Device>(device));
    }
  }
}

c10::DataPtr TorchAllocator::own(void* pointer, Device device) {
  return {pointer, pointer, &release, cuda(device)};
}

c10::DataPtr TorchAllocator::allocate(size_t bytes) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  return own(allocate_on(bytes, describe(stream)), stream.device_index());
}

c10::DataPtr TorchAllocator::allocate_at(size_t bytes, void* address) {
  TORCH_CHECK(address || bytes == 0, "Could not allocate CUDA storage at exact address 0");
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const tessalloc_stream described = describe(stream);
  const tessalloc_pool pool = routes_.pool_for(described);
  TESSALLOC_SINCE_2_16(if (restored_.holds(address)) {
    return restored_.allocate_at(stream.device_index(), to_torch(pool), bytes, address);
  })
  const tessalloc_pool part = PlainMemory::part_holding(described.device, pool, address);
  return own(allocate_watched(bytes, described, part, address), stream.device_index());
}

void* TorchAllocator::raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
  return allocate_on(bytes, {stream, c10::cuda::current_device(), 0});
}

inline void* TorchAllocator::allocate_on(size_t bytes, tessalloc_stream stream) {
  if (C10_UNLIKELY(never_cache_ || !enabled_.load(std::memory_order_relaxed))) {
    return uncached_.allocate(bytes);
  }
  if (C10_UNLIKELY(routes_.any() || history_.active() || is_traced())) {
    return allocate_watched(bytes, stream, pool_for(stream), nullptr);
  }
  void* pointer = nullptr;
  const tessalloc_status status = tessalloc_allocate(core, bytes, stream, &pointer);
  if (C10_UNLIKELY(status != TESSALLOC_OK)) fail_allocation(status, bytes, stream, {});
  return pointer;
}

tessalloc_pool TorchAllocator::pool_for(tessalloc_stream stream) {
  const tessalloc_pool pool = routes_.pool_for(stream);
  return plain_.is_wanted() ? plain_.stand_in_for(stream.device, pool) : pool;
}

void* TorchAllocator::allocate_watched(size_t bytes, tessalloc_stream stream, tessalloc_pool pool,
                                       void* address) {
  if (bytes == 0) return nullptr;
  const History::Call call(history_, caching::RecordContext::STATE);
  void* pointer = nullptr;
  const tessalloc_status status =
      is_eager_twin(pool) ? plain_.allocate_eager(bytes, stream, address, &pointer)
                          : tessalloc_pool_allocate(core, pool, bytes, stream, address, &pointer);
  if (status != TESSALLOC_OK) fail_allocation(status, bytes, stream, pool);
  if (c10::memoryProfilingEnabled()) report_to_profiler(pointer, locate(pointer), 1);
  if (const auto* sanitizer = GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
  }
  return pointer;
}

void TorchAllocator::fail_allocation(tessalloc_status status, size_t bytes, tessalloc_stream stream,
                                     tessalloc_pool pool) {
  std::string message = tessalloc_last_error();  // before an observer can replace it
  if (const std::exception_ptr thrown = PoolSource::take_failure()) std::rethrow_exception(thrown);
  if (status != TESSALLOC_OUT_OF_MEMORY) fail(status, message);
  if (is_eager_twin(pool) || is_twin(pool)) {
    message +=
        "\nThis request needed plain memory, for expandable_segments:False or torch_memory_saver. "
        "That counts as a private pool's, and is neither defragmented nor spilled.";
  }

  const auto device = static_cast<Device>(stream.device);
  const auto [available, total] = getMemoryInfo(device);
  const auto allowed = static_cast<size_t>(getMemoryFraction(device) * static_cast<double>(total));
  const tessalloc_stats stats = stats_of(device);
  // PyTorch keeps the device's free bytes where an address would be.
  history_.add(caching::TraceEntry::OOM,
               {{}, device, reinterpret_cast<void*>(available), bytes, stream.handle, pool});
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes), level(stats.allocated_bytes),
                                   level(stats.reserved_bytes), cuda(device));

  std::unique_lock lock(mutex_);
  const auto observers = oom_observers_;
  TESSALLOC_SINCE_2_12(const auto rejection_observers = rejection_observers_;
                       const bool rejected = CUDAAllocatorConfig::throw_on_cudamalloc_oom() &&
                                             (allowed < total || rejection_fraction_ < 1);
                       rejections_[device] += rejected;)
  lock.unlock();
  for (const auto& observer : observers) observer(device, bytes, allowed, available);
  TESSALLOC_SINCE_2_12(if (rejected) {
    for (const auto& observer : rejection_observers) {
      observer(device, bytes, level(stats.reserved_bytes), total);
    }
  })
  fail(status, message);
}

void TorchAllocator::release(void* pointer) {
  TorchAllocator& self = instance();
  if (C10_UNLIKELY(self.history_.active() || is_traced())) return self.release_watched(pointer);
  const tessalloc_status status = tessalloc_free(core, pointer);
  if (C10_UNLIKELY(status != TESSALLOC_OK)) self.release_foreign(status, pointer);
}

void TorchAllocator::release_watched(void* pointer) {
  const History::Call call(history_, caching::RecordContext::ALL);
  tessalloc_location location;
  const bool known = tessalloc_locate(core, pointer, &location, sizeof location) == TESSALLOC_OK;
  if (const auto* sanitizer = GPUTrace::get_trace(); sanitizer && known) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
  }
  const tessalloc_status status = tessalloc_free(core, pointer);
  if (status != TESSALLOC_OK) return release_foreign(status, pointer);
  if (known && c10::memoryProfilingEnabled()) report_to_profiler(pointer, location, -1);
}

void TorchAllocator::release_foreign(tessalloc_status status, void* pointer) {
  uncached_.owns(pointer) ? uncached_.free(pointer) : fail(status);
}

void* TorchAllocator::getBaseAllocation(void* pointer, size_t* size) {
  TESSALLOC_SINCE_2_16(
      if (restored_.holds(pointer)) return replaced_->getBaseAllocation(pointer, size);)
  const tessalloc_location location = locate(pointer);
  if (size) *size = location.plain_base ? location.plain_bytes : location.bytes;
  return location.plain_base ? location.plain_base : pointer;
}

void TorchAllocator::recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  TESSALLOC_SINCE_2_16(if (restored_.any()) replaced_->recordStream(data, stream);)
  // Tensors made from DLPack or a raw pointer are someone else's.
  if (data.get_deleter() != &release) return;
  const tessalloc_status status =
      tessalloc_record_stream(core, data.get_context(), describe(stream));
  // cudaFree waits for the device.
  if (status != TESSALLOC_OK && !uncached_.owns(data.get_context())) fail(status);
}

void TorchAllocator::emptyCache(Pool pool) {
  const History::Call call(history_, caching::RecordContext::ALL);
  TESSALLOC_SINCE_2_16(if (restored_.any()) replaced_->emptyCache(pool);)
  if (pool == Pool{0, 0}) return check(tessalloc_empty_cache(core));
  for (int device = 0; device < device_count_; ++device) {
    if (!parts_of(device, pool).empty()) check(tessalloc_trim_pools(core, device));
  }
}

double TorchAllocator::getMemoryFraction(Device device) {
  const std::lock_guard lock(mutex_);
  return fractions_.try_emplace(existing(device), 1.0).first->second;
}

void TorchAllocator::setMemoryFraction(double fraction, Device device) {
  TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
              ". Please set within [0, 1].");
  const std::lock_guard lock(mutex_);
  fractions_[existing(device)] = fraction;
  apply_limit(device);
}

void TorchAllocator::cacheInfo(Device device, size_t* largest_block) {
  size_t available = 0;
  check(tessalloc_largest_available(core, device, &available));
  *largest_block = std::max(*largest_block, available);
}

void TorchAllocator::attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
  const std::lock_guard lock(mutex_);
  oom_observers_.push_back(std::move(observer));
}

TESSALLOC_SINCE_2_12(
    void TorchAllocator::attachOomRejectionObserver(caching::OomRejectionObserver observer) {
      const std::lock_guard lock(mutex_);
      rejection_observers_.push_back(std::move(observer));
    })

caching::DeviceStats TorchAllocator::getDeviceStats(Device device) {
  const tessalloc_stats ours = stats_of(existing(device));
  caching::DeviceStats stats;
  add_gauges(ours.allocated_blocks, stats.allocation);
  add_gauges(ours.allocated_bytes, stats.allocated_bytes);
  add_gauges(ours.active_blocks, stats.active);
  add_gauges(ours.active_bytes, stats.active_bytes);
  add_gauges(ours.requested_bytes, stats.requested_bytes);
  add_gauges(ours.reserved_handles, stats.segment);
  add_gauges(ours.reserved_bytes, stats.reserved_bytes);
  stats.num_ooms = ours.ooms;
  stats.num_sync_all_streams = ours.device_syncs;
  stats.num_device_alloc = ours.reserved_handles[TESSALLOC_ALL].added;
  stats.num_device_free = ours.reserved_handles[TESSALLOC_ALL].removed;
  stats.max_split_size = -1;  // no limit, as the stock allocator reports it
  TESSALLOC_SINCE_2_13(for (const tessalloc_pool_info& pool
                            : pools_of(device)) {
    if (is_eager_twin(pool.pool)) continue;
    add_gauges(pool.reserved_bytes, stats.reserved_bytes_by_private_pools[to_torch(pool.pool)]);
  })
  TESSALLOC_SINCE_2_16(restored_.add_stats(device, stats);)
  TESSALLOC_SINCE_2_12(const std::lock_guard lock(mutex_);
                       stats.num_oom_rejections = rejections_[device];)
  return stats;
}

void TorchAllocator::resetAccumulatedStats(Device device) {
  check(tessalloc_reset_totals(core, existing(device)));
  TESSALLOC_SINCE_2_16(if (restored_.any()) replaced_->resetAccumulatedStats(device);)
  TESSALLOC_SINCE_2_12(const std::lock_guard lock(mutex_); rejections_.erase(device);)
}

void TorchAllocator::resetPeakStats(Device device) {
  check(tessalloc_reset_peaks(core, existing(device)));
  TESSALLOC_SINCE_2_16(if (restored_.any()) replaced_->resetPeakStats(device);)
}

TorchAllocator::Device TorchAllocator::existing(Device device) const {
  TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ",
              static_cast<int>(device), ": there are ", device_count_.load(),
              " CUDA devices, or CUDA has not been initialised.");
  return device;
}

}  // namespace tessalloc::torch_ext
