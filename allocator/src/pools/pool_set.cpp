#include "pools/pool_set.h"

#include <algorithm>
#include <string>

#include "support/error.h"

namespace tessalloc {
namespace {

// A pool's segments span the device at first. Later pools get fewer addresses, so that thousands of
// graphs take some hundred times the device, and not the process's address space.
constexpr size_t kPoolsPerStep = 16;

[[noreturn]] void reject_pool(tessalloc_pool id, const char* why) {
  throw Error(TESSALLOC_INVALID_ARGUMENT,
              "pool (" + std::to_string(id.first) + ", " + std::to_string(id.second) + ") " + why);
}

}  // namespace

PrivatePool* PoolSet::find(tessalloc_pool id) {
  const auto found = pools_.find({id.first, id.second});
  return found == pools_.end() ? nullptr : &found->second;
}

PrivatePool& PoolSet::in_use(tessalloc_pool id) {
  PrivatePool* pool = find(id);
  if (!pool || pool->users == 0)
    reject_pool(id, "does not exist on this device, or has been released");
  return *pool;
}

size_t PoolSet::reserved_bytes() {
  size_t total = 0;
  for (auto& [key, pool] : pools_) total += pool.reserved().current();
  return total;
}

PrivatePool& PoolSet::retain(tessalloc_pool id, const tessalloc_source* source) {
  if (same(id, kNoPool)) reject_pool(id, "is not a pool's name");
  if (source && find(id)) reject_pool(id, "exists already, and cannot be given a source");
  if (source && !(source->allocate && source->free))
    reject_pool(id, "has a source that lacks a function");
  const size_t addresses = supplies_.holdings.device_bytes() / (1 + pools_.size() / kPoolsPerStep);
  PrivatePool& pool =
      pools_.try_emplace({id.first, id.second}, supplies_, id, source, addresses).first->second;
  ++pool.users;
  return pool;
}

void PoolSet::release(tessalloc_pool id) {
  PrivatePool& pool = in_use(id);
  if (--pool.users > 0) return;
  pool.last_use = streams_.nobody().mark();
  streams_.home().captures.retract(std::exchange(pool.openings, 0));
}

void PoolSet::open(tessalloc_pool id, const Stream& stream) {
  ++in_use(id).openings;
  streams_.refresh(&stream, true);  // no fence can be recorded during the capture
  streams_.home().captures.announce(stream.persistent());
}

void PoolSet::close(tessalloc_pool id) {
  PrivatePool& pool = in_use(id);
  if (pool.openings == 0) reject_pool(id, "is not open");
  --pool.openings;
  streams_.home().captures.retract(1);
}

Block* PoolSet::take_on_oom(size_t size, Stream& stream) {
  for (auto& [key, pool] : pools_) {
    if (pool.users == 0 || !pool.has(TESSALLOC_POOL_USE_ON_OOM)) continue;
    if (Block* block = pool.take(size, stream)) return block;
    if (pool.has(TESSALLOC_POOL_NO_SPLIT)) continue;
    if (Block* block = pool.heaps()[kLargeRange].take(size, stream)) return block;
  }
  return nullptr;
}

bool PoolSet::release_surplus(const Stream& caller) {
  std::vector<PrivatePool*> all;
  {
    const BlockGuard guard(supplies_.lock);
    for (auto& [key, pool] : pools_) all.push_back(&pool);
  }
  return std::any_of(all.begin(), all.end(), [&](PrivatePool* pool) REQUIRES(growth_lock) {
    return pool->release_surplus(caller);
  });
}

void PoolSet::hold(Block* block, tessalloc_pool foreign) {
  Held& held = held_.emplace_back(Held{block, {foreign}});
  for (auto& [key, pool] : pools_) {
    if (pool.openings == 0) continue;
    pool.in_graph = true;
    held.keepers.push_back(pool.id());
  }
}

bool PoolSet::any_abandoned_memory() {
  const BlockGuard guard(supplies_.lock);
  return std::any_of(pools_.begin(), pools_.end(), [](auto& entry) REQUIRES(block_lock) {
    return entry.second.users == 0 && entry.second.reserved().current() > 0;
  });
}

void PoolSet::release_abandoned() {
  for (PrivatePool* pool : drained()) {
    pool->release_idle();
    extract_if_empty(*pool);  // which is destroyed here, so its source closes outside the lock
  }
}

std::vector<PrivatePool*> PoolSet::drained() {
  const BlockGuard guard(supplies_.lock);
  std::vector<PrivatePool*> found;
  for (auto& [key, pool] : pools_) {
    if (is_drained(pool)) found.push_back(&pool);
  }
  return found;
}

PoolSet::Pools::node_type PoolSet::extract_if_empty(PrivatePool& pool) {
  const BlockGuard guard(supplies_.lock);
  return pool.is_empty() ? pools_.extract({pool.id().first, pool.id().second}) : Pools::node_type();
}

std::vector<Block*> PoolSet::take_unheld() {
  const auto keeps = [&](tessalloc_pool id) REQUIRES(block_lock) {
    const PrivatePool* pool = find(id);
    return pool && !is_drained(*pool);
  };
  const auto end = std::partition(held_.begin(), held_.end(), [&](const Held& held) {
    return std::any_of(held.keepers.begin(), held.keepers.end(), keeps);
  });
  std::vector<Block*> blocks;
  for (auto held = end; held != held_.end(); ++held) blocks.push_back(held->block);
  held_.erase(end, held_.end());
  return blocks;
}

}  // namespace tessalloc
