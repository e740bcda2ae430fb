#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "core.h"

namespace tessalloc::torch_ext {

// Which requests go to which private pool: between beginAllocateToPool and its end, those that a
// filter accepts. The latest route wins.
class PoolRoutes {
 public:
  // Whether a request may belong anywhere but in the device's own heaps.
  bool any() const { return any_.load(std::memory_order_relaxed); }

  // While requests may need plain memory. The hot path then has one flag to read for both.
  void divert_all(bool on) {
    const std::lock_guard lock(mutex_);
    diverted_ = on;
    update();
  }

  // Around a fork.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

  void begin(c10::DeviceIndex device, c10::MempoolId_t pool,
             std::function<bool(cudaStream_t)> filter) {
    {
      const std::lock_guard lock(mutex_);
      TORCH_CHECK(find(device, pool) == routes_.end(),
                  "beginAllocateToPool: already recording to mempool_id");
    }
    check(tessalloc_pool_retain(core, device, to_core(pool), nullptr));
    check(tessalloc_pool_open(core, to_core(pool),
                              describe(c10::cuda::getCurrentCUDAStream(device))));
    const std::lock_guard lock(mutex_);
    routes_.push_back({device, pool, std::move(filter)});
    update();
  }

  void end(c10::DeviceIndex device, c10::MempoolId_t pool) {
    {
      const std::lock_guard lock(mutex_);
      const auto route = find(device, pool);
      TORCH_CHECK(route != routes_.end(), "endAllocatePool: not currently recording to mempool_id");
      routes_.erase(route);
      update();
    }
    check(tessalloc_pool_close(core, device, to_core(pool)));
  }

  // For a pool that has lost its last user in mid-capture, whose filter may refer to a dead graph.
  void drop(c10::DeviceIndex device, c10::MempoolId_t pool) {
    const std::lock_guard lock(mutex_);
    if (const auto route = find(device, pool); route != routes_.end()) routes_.erase(route);
    update();
  }

  tessalloc_pool pool_for(tessalloc_stream stream) {
    if (!any()) return {};
    const std::lock_guard lock(mutex_);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
      if (route->device == stream.device &&
          route->accepts(static_cast<cudaStream_t>(stream.handle))) {
        return to_core(route->pool);
      }
    }
    return {};
  }

 private:
  struct Route {
    c10::DeviceIndex device;
    c10::MempoolId_t pool;
    std::function<bool(cudaStream_t)> accepts;
  };

  void update() { any_ = diverted_ || !routes_.empty(); }

  std::vector<Route>::iterator find(c10::DeviceIndex device, c10::MempoolId_t pool) {
    return std::find_if(routes_.begin(), routes_.end(), [&](const Route& route) {
      return route.device == device && route.pool == pool;
    });
  }

  std::atomic<bool> any_{false};
  std::mutex mutex_;
  bool diverted_ = false;
  std::vector<Route> routes_;
};

}  // namespace tessalloc::torch_ext
