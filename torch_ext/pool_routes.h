// Both routes use this, so it needs no header of torch's.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "tessalloc/pools.h"

namespace tessalloc {

// Which requests go to which private pool: between beginAllocateToPool and its end, those that a
// filter accepts by their stream's `Handle`. The latest route wins.
template <class Handle>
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

  bool has(int device, tessalloc_pool pool) {
    const std::lock_guard lock(mutex_);
    return find(device, pool) != routes_.end();
  }

  void add(int device, tessalloc_pool pool, std::function<bool(Handle)> filter) {
    const std::lock_guard lock(mutex_);
    routes_.insert(routes_.begin(), {device, pool, std::move(filter)});
    update();
  }

  // Returns whether there was one.
  bool remove(int device, tessalloc_pool pool) {
    const std::lock_guard lock(mutex_);
    const auto route = find(device, pool);
    if (route == routes_.end()) return false;
    routes_.erase(route);
    update();
    return true;
  }

  tessalloc_pool pool_for(tessalloc_stream stream) {
    if (!any()) return {};
    const std::lock_guard lock(mutex_);
    for (const auto& [device, pool, accepts] : routes_) {
      if (device == stream.device && accepts(static_cast<Handle>(stream.handle))) return pool;
    }
    return {};
  }

 private:
  struct Route {
    int device;
    tessalloc_pool pool;
    std::function<bool(Handle)> accepts;
  };

  void update() { any_ = diverted_ || !routes_.empty(); }

  typename std::vector<Route>::iterator find(int device, tessalloc_pool pool) {
    return std::find_if(routes_.begin(), routes_.end(), [&](const Route& route) {
      return route.device == device && route.pool.first == pool.first &&
             route.pool.second == pool.second;
    });
  }

  std::atomic<bool> any_{false};
  std::mutex mutex_;
  bool diverted_ = false;
  std::vector<Route> routes_;  // the latest first
};

}  // namespace tessalloc
