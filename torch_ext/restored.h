#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "core.h"

#if TESSALLOC_HAS_RESTORED_SEGMENTS
namespace tessalloc::torch_ext {

// Segments restored at the addresses that they had in another process. They must never move, and
// their layout is PyTorch's, so the stock allocator holds them and serves requests for an address
// inside them. Until one is restored, nothing here calls it.
class Restored {
 public:
  explicit Restored(caching::CUDAAllocator& stock) : stock_(stock) {}

  bool any() const { return any_.load(std::memory_order_relaxed); }

  // Before a segment is restored into a pool.
  void begin(c10::DeviceIndex device, c10::MempoolId_t pool) {
    const std::lock_guard lock(mutex_);
    if (pool != kDefault && pools_.emplace(device, pool).second) {
      stock_.createOrIncrefPool(device, pool);
    }
    any_ = true;
  }

  // When a pool has lost its last user.
  void forget(c10::DeviceIndex device, c10::MempoolId_t pool) {
    if (!any()) return;
    const std::lock_guard lock(mutex_);
    if (pools_.erase({device, pool})) stock_.releasePool(device, pool);
  }

  std::vector<caching::SegmentInfo> segments(c10::MempoolId_t pool) {
    if (!any()) return {};
    return stock_.snapshot(pool, false).segments;
  }

  bool holds(const void* pointer) {
    const auto address = reinterpret_cast<size_t>(pointer);
    const std::vector<caching::SegmentInfo> all = segments(kDefault);
    return std::any_of(all.begin(), all.end(), [&](const caching::SegmentInfo& segment) {
      return segment.address <= address && address < segment.address + segment.total_size;
    });
  }

  c10::DataPtr allocate_at(c10::DeviceIndex device, c10::MempoolId_t pool, size_t bytes,
                           void* address) {
    const std::lock_guard lock(mutex_);
    if (pool == kDefault) return stock_.allocateWithAddress(bytes, address);
    stock_.beginAllocateToPool(device, pool, [](cudaStream_t) { return true; });
    const auto end_route = c10::make_scope_exit([&] {
      stock_.endAllocateToPool(device, pool);
      stock_.releasePool(device, pool);
    });
    return stock_.allocateWithAddress(bytes, address);
  }

  void add_stats(c10::DeviceIndex device, caching::DeviceStats& stats) {
    if (!any()) return;
    using Stats = caching::DeviceStats;
    const Stats held = stock_.getDeviceStats(device);
    const auto add = [](auto& sum, const auto& part) {
      for (size_t kind = 0; kind < sum.size(); ++kind) add_to(sum[kind], part[kind]);
    };
    for (const auto figure :
         {&Stats::allocation, &Stats::allocated_bytes, &Stats::active, &Stats::active_bytes,
          &Stats::requested_bytes, &Stats::segment, &Stats::reserved_bytes}) {
      add(stats.*figure, held.*figure);
    }
    for (const auto& [pool, reserved] : held.reserved_bytes_by_private_pools) {
      add(stats.reserved_bytes_by_private_pools[pool], reserved);
    }
  }

 private:
  static constexpr c10::MempoolId_t kDefault{0, 0};

  caching::CUDAAllocator& stock_;
  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::set<std::pair<c10::DeviceIndex, c10::MempoolId_t>> pools_;
};

}  // namespace tessalloc::torch_ext
#endif
