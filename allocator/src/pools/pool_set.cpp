#include "pools/pool_set.h"

#include <algorithm>
#include <string>

#include "support/error.h"

namespace tessalloc {
namespace {

// A pool's segments span the device at first. Later pools get fewer addresses, so that thousands of
// graphs take some hundred times the device, and not the process's address space.
constexpr size_t kPoolsPerStep = 16;

[[noreturn]] void reject(tessalloc_pool id, const char* why) {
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
  if (!pool || pool->users == 0) reject(id, "does not exist on this device, or has been released");
  return *pool;
}

PrivatePool& PoolSet::retain(tessalloc_pool id, const tessalloc_source* source) {
  if (same(id, kNoPool)) reject(id, "is not a pool's name");
  if (source && find(id)) reject(id, "exists already, and cannot be given a source");
  if (source && !(source->allocate && source->free))
    reject(id, "has a source that lacks a function");
  const size_t addresses =
      can_map_ ? state_.traits.total_bytes / (1 + pools_.size() / kPoolsPerStep) : 0;
  const std::lock_guard lock(state_.lock);
  PrivatePool& pool =
      pools_.try_emplace({id.first, id.second}, state_, id, source, addresses).first->second;
  ++pool.users;
  return pool;
}

PrivatePool& PoolSet::stray() {
  PrivatePool* pool = find(kStrayPool);
  return pool ? *pool : retain(kStrayPool, nullptr);
}

void PoolSet::release(tessalloc_pool id) {
  PrivatePool& pool = in_use(id);
  if (--pool.users > 0) return;
  pool.last_use = state_.streams.nobody().mark();
  state_.driver.captures -= static_cast<int>(std::exchange(pool.openings, 0));
}

void PoolSet::open(tessalloc_pool id, const Stream& stream) {
  ++in_use(id).openings;
  state_.streams.refresh(&stream, true);  // no fence can be recorded during the capture
  state_.driver.announce_capture(stream.persistent());
}

void PoolSet::close(tessalloc_pool id) {
  PrivatePool& pool = in_use(id);
  if (pool.openings == 0) reject(id, "is not open");
  --pool.openings;
  --state_.driver.captures;
}

Block* PoolSet::take_on_oom(size_t size, Stream& stream) {
  for (auto& [key, pool] : pools_) {
    if (pool.users == 0 || !pool.has(TESSALLOC_POOL_USE_ON_OOM)) continue;
    if (Block* block = pool.take(size, stream)) return block;
    if (pool.has(TESSALLOC_POOL_NO_SPLIT)) continue;
    if (Block* block = pool.heaps()[kLargePool].take(size, stream)) return block;
  }
  return nullptr;
}

void PoolSet::hold(Block* block) {
  Held& held = held_.emplace_back(Held{block, {}});
  for (auto& [key, pool] : pools_) {
    if (pool.openings == 0) continue;
    pool.in_graph = true;
    held.keepers.push_back(pool.id());
  }
}

bool PoolSet::any_abandoned_memory() {
  const std::lock_guard lock(state_.lock);
  return std::any_of(pools_.begin(), pools_.end(), [](auto& entry) {
    return entry.second.users == 0 && entry.second.reserved().current() > 0;
  });
}

void PoolSet::release_abandoned() {
  for (auto next = pools_.begin(); next != pools_.end();) {
    const auto entry = next++;
    PrivatePool& pool = entry->second;
    std::unique_lock lock(state_.lock);
    if (!is_drained(pool)) continue;
    lock.unlock();
    pool.release_idle();
    lock.lock();
    if (!pool.heaps()[kSmallPool].segments().empty()) continue;
    if (!pool.heaps()[kLargePool].segments().empty()) continue;
    const auto gone = pools_.extract(entry);
    lock.unlock();  // before its source is closed
  }
}

std::vector<Block*> PoolSet::take_unheld() {
  const std::lock_guard lock(state_.lock);
  const auto keeps = [&](tessalloc_pool id) {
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
