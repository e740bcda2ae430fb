#pragma once

#include <map>
#include <utility>
#include <vector>

#include "pools/private_pool.h"

namespace tessalloc {

// Serves captures that nobody announced. Nor is their graphs' end known, so it is never released.
constexpr tessalloc_pool kStrayPool = {UINT64_MAX, UINT64_MAX};

// The private pools of one device, and their lifetimes. See Note [Private pools].
// Pools come and go inside both locks, so either is enough to look one up.
class PoolSet {
 public:
  PoolSet(DeviceState& state, bool can_map) : state_(state), can_map_(can_map) {}

  PrivatePool* find(tessalloc_pool id);
  // Throws unless it has a user.
  PrivatePool& in_use(tessalloc_pool id);

  template <class Visit>
  void for_each(Visit&& visit) {
    for (auto& [key, pool] : pools_) visit(pool);
  }

  // These run inside the lock.
  void release(tessalloc_pool id);
  void open(tessalloc_pool id, const Stream& stream);
  void close(tessalloc_pool id);
  Block* take_on_oom(size_t size, Stream& stream);
  // Keeps a freed block of the device's own heaps for as long as any pool that is open now.
  void hold(Block* block);
  template <class Visit>
  void for_each_held(Visit&& visit) const {
    for (const Held& held : held_) visit(*held.block);
  }

  // These run outside it.
  PrivatePool& retain(tessalloc_pool id, const tessalloc_source* source);
  PrivatePool& stray();
  bool any_abandoned_memory();
  // Gives back what the pools without a user can.
  void release_abandoned();
  // The held blocks that no graph can use any more.
  std::vector<Block*> take_unheld();

 private:
  struct Held {
    Block* block;
    std::vector<tessalloc_pool> keepers;
  };

  bool is_drained(const PrivatePool& pool) const {
    return pool.users == 0 && (!pool.in_graph || pool.last_use.finished());
  }

  DeviceState& state_;
  bool can_map_;
  std::map<std::pair<uint64_t, uint64_t>, PrivatePool> pools_;
  std::vector<Held> held_;
};

}  // namespace tessalloc
