// Note [Plain twins]
// A library needs plain memory when it has switched expandable_segments off, or when
// torch_memory_saver is waiting to see a cudaMalloc. Mapped blocks that are already cached must not
// serve it. So a graph's pool gets a plain twin, which lives as long as the pool has a user, and
// the device's own heaps get one too, the eager twin. That one has a user only during a request.
// At all other times the core gives its idle segments back whenever it needs room.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "core.h"

namespace tessalloc::torch_ext {

class PlainMemory {
 public:
  // Once, before any request.
  void find_memory_saver();
  bool has_memory_saver() const { return in_saver_region_ != nullptr; }

  void want_always(bool on) { always_ = on; }
  // By the calling thread.
  bool is_wanted() const { return always_ || (has_memory_saver() && in_saver_region_.load()()); }

  // Adds a user to a plain pool, which is made if need be.
  void retain(int device, tessalloc_pool pool);
  // For a pool that is plain itself.
  void needs_no_twin(int device, c10::MempoolId_t pool);
  // When a pool has lost its last user.
  void forget(int device, c10::MempoolId_t pool);

  // The pool that has plain memory for this one's requests.
  tessalloc_pool stand_in_for(int device, tessalloc_pool pool);
  // The pool itself, unless the address is its twin's.
  static tessalloc_pool part_holding(int device, tessalloc_pool pool, const void* address);

  tessalloc_status allocate_eager(size_t bytes, tessalloc_stream stream, void* address, void** out);
  // When any request has missed the cache.
  static void before_growth();

 private:
  struct EagerTwin {
    uint64_t number = 0;
    std::weak_ptr<void> source;
  };

  tessalloc_pool retain_eager(int device);

  std::atomic<bool> always_{false};
  std::atomic<bool (*)()> in_saver_region_{nullptr};

  std::mutex pools_mutex_;
  std::map<std::pair<int, c10::MempoolId_t>, tessalloc_pool> stand_ins_;

  std::mutex eager_mutex_;  // held throughout a request, so that it is the twin's only user
  std::map<int, EagerTwin> eager_;
};

}  // namespace tessalloc::torch_ext
