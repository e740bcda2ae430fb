#pragma once

#include "device/release.h"

namespace tessalloc {

// The calls of tessalloc/pools.h that change a pool's lifetime or options, each under its locks.
class PoolCalls {
 public:
  PoolCalls(Blocks& blocks, Backing& backing, Release& release)
      : blocks_(blocks), backing_(backing), release_(release) {}

  void retain(tessalloc_pool pool, const tessalloc_source* source)
      EXCLUDES(growth_lock, block_lock) {
    const GrowthGuard growing(blocks_.locks.growth);
    if (!exists(pool)) release_.clear_way_for_pool();
    const BlockGuard guard(blocks_.locks.blocks);
    backing_.pools.retain(pool, source);
  }

  void release(tessalloc_pool pool) EXCLUDES(block_lock) {
    const BlockGuard guard(blocks_.locks.blocks);
    backing_.pools.release(pool);
  }

  void set_option(tessalloc_pool pool, tessalloc_pool_option option, bool on)
      EXCLUDES(growth_lock, block_lock) {
    const GrowthGuard growing(blocks_.locks.growth);
    const BlockGuard guard(blocks_.locks.blocks);
    backing_.pools.in_use(pool).set(option, on);
  }

  void open(tessalloc_pool pool, tessalloc_stream stream) EXCLUDES(growth_lock, block_lock) {
    const GrowthGuard growing(
        blocks_.locks.growth);  // so that no other thread is about to synchronise
    const BlockGuard guard(blocks_.locks.blocks);
    backing_.pools.open(pool, blocks_.streams.get(stream));
  }

  void close(tessalloc_pool pool) EXCLUDES(block_lock) {
    const BlockGuard guard(blocks_.locks.blocks);
    backing_.pools.close(pool);
  }

 private:
  bool exists(tessalloc_pool pool) EXCLUDES(block_lock) {
    const BlockGuard guard(blocks_.locks.blocks);
    return backing_.pools.find(pool) != nullptr;
  }

  Blocks& blocks_;
  Backing& backing_;
  Release& release_;
};

}  // namespace tessalloc
