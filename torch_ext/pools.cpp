// TorchAllocator's private pools: those of graphs, and torch.cuda.MemPool.
#include <algorithm>
#include <utility>

#include "pool_source.h"
#include "torch_allocator.h"

namespace tessalloc::torch_ext {
namespace {

struct LiveBlock : tessalloc_block_info {
  tessalloc_pool part;
};

// Replaying a graph brings its tensors to life behind the allocator's back. Before recording the
// next graph, CUDA graph trees put the pool's live blocks back as they were after that one.
struct Checkpoint final : caching::AllocatorState {
  c10::MempoolId_t pool;
  std::vector<LiveBlock> blocks;
};

void check_in_use(int device, c10::MempoolId_t pool) {
  const auto found = find_pool(device, pool);
  TORCH_CHECK(found && found->users > 0, "Could not find pool of id (", pool.first, ", ",
              pool.second, "), or it has been released");
}

std::vector<LiveBlock> live_blocks(int device, c10::MempoolId_t pool) {
  const std::vector<tessalloc_pool> parts = parts_of(device, pool);
  TORCH_CHECK(!parts.empty(), "Could not find pool of id (", pool.first, ", ", pool.second, ")");
  std::vector<LiveBlock> blocks;
  for (const tessalloc_pool part : parts) {
    auto add = [&](const tessalloc_block_info* block) {
      if (block->state == TESSALLOC_BLOCK_LIVE) blocks.push_back({*block, part});
    };
    const tessalloc_snapshot_visitor visitor{nullptr, &call_lambda<decltype(add)>, &add};
    check(tessalloc_snapshot(core, device, part, &visitor));
  }
  return blocks;
}

void set_option(int device, c10::MempoolId_t pool, tessalloc_pool_option option, bool on) {
  check(tessalloc_pool_set_option(core, device, to_core(pool), option, on));
}

}  // namespace

void TorchAllocator::beginAllocateToPool(Device device, Pool pool,
                                         std::function<bool(cudaStream_t)> filter) {
  TORCH_CHECK(!routes_.has(existing(device), to_core(pool)),
              "beginAllocateToPool: already recording to mempool_id");
  check(tessalloc_pool_retain(core, device, to_core(pool), nullptr));
  check(
      tessalloc_pool_open(core, to_core(pool), describe(c10::cuda::getCurrentCUDAStream(device))));
  routes_.add(device, to_core(pool), std::move(filter));
  // vLLM and SGLang pass a graph's buffers to cudaIpcGetMemHandle, as the stock allocator allows.
  set_option(device, pool, TESSALLOC_POOL_PLAIN_FIRST, !maps_graphs_);
}

void TorchAllocator::endAllocateToPool(Device device, Pool pool) {
  TORCH_CHECK(routes_.remove(existing(device), to_core(pool)),
              "endAllocatePool: not currently recording to mempool_id");
  check(tessalloc_pool_close(core, device, to_core(pool)));
}

void TorchAllocator::createOrIncrefPool(Device device, Pool pool, PoolAllocator allocator) {
  if (allocator) {
    PoolSource::retain_pool(
        existing(device), to_core(pool),
        [allocator](size_t bytes) { return allocator->raw_alloc(bytes); },
        [allocator](void* segment) { allocator->raw_delete(segment); });
  } else if (!find_pool(existing(device), pool)) {
    // This makes a MemPool, whose users register its segments or pass them to cudaIpcGetMemHandle.
    plain_.retain(device, to_core(pool));
  } else {
    return check(tessalloc_pool_retain(core, device, to_core(pool), nullptr));
  }
  plain_.needs_no_twin(device, pool);
}

void TorchAllocator::releasePool(Device device, Pool pool) {
  check(tessalloc_pool_release(core, existing(device), to_core(pool)));
  if (getPoolUseCount(device, pool) > 0) return;
  routes_.remove(device, to_core(pool));  // in mid-capture, its filter may refer to a dead graph
  plain_.forget(device, pool);
  TESSALLOC_SINCE_2_16(restored_.forget(device, pool);)
}

int TorchAllocator::getPoolUseCount(Device device, Pool pool) {
  const auto found = find_pool(existing(device), pool);
  return found ? static_cast<int>(found->users) : 0;
}

void TorchAllocator::setUseOnOOM(Device device, Pool pool TESSALLOC_SINCE_2_11(, bool on)) {
  TESSALLOC_BEFORE_2_11(const bool on = true;)
  set_option(existing(device), pool, TESSALLOC_POOL_USE_ON_OOM, on);
}

void TorchAllocator::setNoSplit(Device device, Pool pool) {
  set_option(existing(device), pool, TESSALLOC_POOL_NO_SPLIT, true);
}

bool TorchAllocator::checkPoolLiveAllocations(Device device, Pool pool,
                                              const std::unordered_set<void*>& expected) {
  const auto blocks = live_blocks(existing(device), pool);
  return blocks.size() == expected.size() &&
         std::all_of(blocks.begin(), blocks.end(),
                     [&](const auto& block) { return expected.count(block.address) != 0; });
}

std::shared_ptr<caching::AllocatorState> TorchAllocator::getCheckpointState(Device device,
                                                                            Pool pool) {
  check_in_use(existing(device), pool);
  auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->pool = pool;
  checkpoint->blocks = live_blocks(device, pool);
  return checkpoint;
}

caching::CheckpointDelta TorchAllocator::setCheckpointPoolState(
    Device device, std::shared_ptr<caching::AllocatorState> state) {
  const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
  TORCH_CHECK(checkpoint, "Expected a checkpoint of Tessalloc's");
  check_in_use(existing(device), checkpoint->pool);
  caching::CheckpointDelta delta;
  for (const LiveBlock& block : live_blocks(device, checkpoint->pool)) {
    release(block.address);
    delta.ptrs_freed.push_back(block.address);
  }
  for (const LiveBlock& block : checkpoint->blocks) {
    // Its own stream may be gone by now, and the core knows which it was.
    void* pointer =
        allocate_watched(block.requested_bytes, {nullptr, device, 1}, block.part, block.address);
    delta.dataptrs_allocd.push_back(own(pointer, device));
  }
  return delta;
}

#if TESSALLOC_HAS_CAPTURE_CONTEXT
// As with the stock allocator, eager code pays for no driver call and starts no context.
bool TorchAllocator::isCaptureContext(Device device) {
  return captures_ > 0 && CUDAAllocator::isCaptureContext(device);
}
#endif

}  // namespace tessalloc::torch_ext
