#pragma once

#include <map>
#include <utility>
#include <vector>

#include "pools/private_pool.h"
#include "streams/stream_set.h"

namespace tessalloc {

// Holds plain memory that the driver gave although it called none free. It has a user only during
// a request, so its idle segments go back whenever room is needed.
constexpr tessalloc_pool kOverflowPool = {uint64_t{1} << 63, UINT64_MAX};

// The private pools of one device, and their lifetimes. See Note [Private pools]. A pool goes away
// only inside both locks, so a reference to one is valid for as long as either is held.
class PoolSet {
 public:
  PoolSet(const PoolSupplies& supplies, StreamSet& streams)
      : supplies_(supplies), streams_(streams) {}

  PrivatePool* find(tessalloc_pool id) REQUIRES(block_lock);
  // Throws unless it has a user.
  PrivatePool& in_use(tessalloc_pool id) REQUIRES(block_lock);

  template <class Visit>
  void for_each(Visit&& visit) REQUIRES(block_lock) NO_LOCK_ANALYSIS {
    for (auto& [key, pool] : pools_) visit(pool);
  }
  size_t reserved_bytes() REQUIRES(block_lock);

  PrivatePool& retain(tessalloc_pool id, const tessalloc_source* source)
      REQUIRES(growth_lock, block_lock);
  void release(tessalloc_pool id) REQUIRES(block_lock);
  // A capture may be under way from `open` to `close`.
  void open(tessalloc_pool id, const Stream& stream) REQUIRES(growth_lock, block_lock);
  void close(tessalloc_pool id) REQUIRES(block_lock);

  Block* take_on_oom(size_t size, Stream& stream) REQUIRES(block_lock);
  // As PrivatePool::release_surplus, for the first pool that has any.
  bool release_surplus(const Stream& caller) REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Keeps a freed block of the common heaps for as long as `foreign`, which may be kNoPool, and any
  // pool that is open now.
  void hold(Block* block, tessalloc_pool foreign) REQUIRES(block_lock);
  template <class Visit>
  void for_each_held(Visit&& visit) const REQUIRES(block_lock) {
    for (const Held& held : held_) visit(*held.block);
  }
  // The held blocks that no graph can use any more.
  std::vector<Block*> take_unheld() REQUIRES(block_lock);

  // An abandoned pool is one without a user.
  bool any_abandoned_memory() EXCLUDES(block_lock);
  void release_abandoned() REQUIRES(growth_lock) EXCLUDES(block_lock);

 private:
  struct Held {
    Block* block;
    std::vector<tessalloc_pool> keepers;
  };
  using Pools = std::map<std::pair<uint64_t, uint64_t>, PrivatePool>;

  static bool is_drained(const PrivatePool& pool) REQUIRES(block_lock) {
    return pool.users == 0 && (!pool.in_graph || pool.last_use.finished());
  }
  std::vector<PrivatePool*> drained() EXCLUDES(block_lock);
  Pools::node_type extract_if_empty(PrivatePool& pool) REQUIRES(growth_lock) EXCLUDES(block_lock);

  const PoolSupplies supplies_;
  StreamSet& streams_;
  Pools pools_ GUARDED_BY(block_lock);
  std::vector<Held> held_ GUARDED_BY(block_lock);
};

}  // namespace tessalloc
