#pragma once

#include "device/release.h"

namespace tessalloc {

// The calls of tessalloc/pools.h that change a pool's lifetime or options, each under its locks.
class PoolCalls {
 public:
  PoolCalls(DeviceLocks& locks, StreamSet& streams, PoolSet& pools, Release& release)
      : locks_(locks), streams_(streams), pools_(pools), release_(release) {}

  void retain(tessalloc_pool pool, const tessalloc_source* source)
      EXCLUDES(growth_lock, block_lock) {
    const GrowthGuard growing(locks_.growth);
    if (!exists(pool)) release_.clear_way_for_pool();
    const BlockGuard guard(locks_.blocks);
    pools_.retain(pool, source);
  }

  void release(tessalloc_pool pool) EXCLUDES(block_lock) {
    const BlockGuard guard(locks_.blocks);
    pools_.release(pool);
  }

  void set_option(tessalloc_pool pool, tessalloc_pool_option option, bool on)
      EXCLUDES(growth_lock, block_lock) {
    const GrowthGuard growing(locks_.growth);
    const BlockGuard guard(locks_.blocks);
    pools_.in_use(pool).set(option, on);
  }

  void open(tessalloc_pool pool, tessalloc_stream stream) EXCLUDES(growth_lock, block_lock) {
    const GrowthGuard growing(locks_.growth);  // so that no other thread is about to synchronise
    const BlockGuard guard(locks_.blocks);
    pools_.open(pool, streams_.get(stream));
  }

  void close(tessalloc_pool pool) EXCLUDES(block_lock) {
    const BlockGuard guard(locks_.blocks);
    pools_.close(pool);
  }

 private:
  bool exists(tessalloc_pool pool) EXCLUDES(block_lock) {
    const BlockGuard guard(locks_.blocks);
    return pools_.find(pool) != nullptr;
  }

  DeviceLocks& locks_;
  StreamSet& streams_;
  PoolSet& pools_;
  Release& release_;
};

}  // namespace tessalloc
