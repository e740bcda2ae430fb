#pragma once

#include "blocks/request.h"
#include "plain/whole_segments.h"

namespace tessalloc {

// Backs the common heaps with segments from cuMemAlloc, for devices without virtual memory
// management. They cannot be defragmented: a segment goes back only when all of it is free.
class PlainCache {
 public:
  PlainCache(BlockLock& lock, CommonHeaps& heaps, Holdings& holdings, const PlainSource& source)
      : lock_(lock), heaps_(heaps), holdings_(holdings), source_(source) {}
  ~PlainCache();
  PlainCache(const PlainCache&) = delete;
  PlainCache& operator=(const PlainCache&) = delete;

  // CommonMemory describes these.
  Block* supply(const Request& request) REQUIRES(growth_lock) EXCLUDES(block_lock);
  void release_idle(size_t bytes) REQUIRES(growth_lock) EXCLUDES(block_lock);
  size_t largest_available(size_t limit) REQUIRES(growth_lock) EXCLUDES(block_lock);

 private:
  Block* reuse(const Request& request) EXCLUDES(block_lock);
  Block* add_segment(const Request& request, size_t size) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  std::optional<Claim> claim_largest_idle_segment() EXCLUDES(block_lock);
  // Returns its size, or 0 if no segment is idle.
  size_t release_largest_idle_segment(const Stream* caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);

  BlockLock& lock_;
  CommonHeaps& heaps_ GUARDED_BY(block_lock);
  Holdings& holdings_;
  PlainSource source_;
};

}  // namespace tessalloc
