#include "device/snapshot.h"

#include <algorithm>

namespace tessalloc {
namespace {

void* pointer(Address address) { return reinterpret_cast<void*>(address); }
Address address_of(const void* at) { return reinterpret_cast<Address>(at); }

// One view for each run of backed blocks.
void add_segments(const Heap& heap, int device, std::vector<SegmentView>& views) {
  for (const Segment& segment : heap.segments()) {
    bool in_run = false;
    for (const Block* block = segment.first; block; block = block->above) {
      const bool continues =
          std::exchange(in_run, block->state == Block::kTaken || block->state == Block::kFree);
      if (!in_run) continue;
      if (!continues) {
        views.push_back(
            {{pointer(block->address), 0, segment.stream ? segment.stream->handle() : nullptr,
              heap.pool(), segment.serial, device, pool_of(heap.id()) == kSmallPool,
              segment.kind != Segment::kPlain},
             {}});
      }
      views.back().info.bytes += block->size;
    }
  }
}

std::vector<tessalloc_block_info> active_blocks(Device& device, tessalloc_pool only) {
  std::vector<tessalloc_block_info> blocks;
  const auto adder = [&](tessalloc_block_state state) {
    return [&blocks, only, state](const Block& block) {
      if (!same(only, kNoPool) && !same(only, segment_of(block).owner->pool())) return;
      blocks.push_back({pointer(block.address), block.size, block.requested,
                        block.mark.stream->handle(), state});
    };
  };
  device.ledger.live.for_each(adder(TESSALLOC_BLOCK_LIVE));
  device.ledger.deferred.for_each(adder(TESSALLOC_BLOCK_AWAITED));
  device.pools.for_each_held(adder(TESSALLOC_BLOCK_AWAITED));
  return blocks;
}

// Whatever lies between active blocks is free, whichever slab or stream it belongs to.
void tile(std::vector<SegmentView>& views, std::vector<tessalloc_block_info> active) {
  std::sort(views.begin(), views.end(), [](const auto& a, const auto& b) {
    return address_of(a.info.address) < address_of(b.info.address);
  });
  std::sort(active.begin(), active.end(), [](const auto& a, const auto& b) {
    return address_of(a.address) < address_of(b.address);
  });
  auto next = active.begin();
  for (SegmentView& view : views) {
    Address at = address_of(view.info.address);
    const Address end = at + view.info.bytes;
    const auto free_up_to = [&](Address stop) {
      if (at < stop)
        view.blocks.push_back({pointer(at), stop - at, 0, nullptr, TESSALLOC_BLOCK_FREE});
    };
    for (; view.info.address && next != active.end() && address_of(next->address) < end; ++next) {
      free_up_to(address_of(next->address));
      view.blocks.push_back(*next);
      at = address_of(next->address) + next->bytes;
    }
    free_up_to(end);
  }
}

}  // namespace

std::vector<SegmentView> snapshot(Device& device, tessalloc_pool only) {
  std::vector<SegmentView> views;
  std::vector<tessalloc_block_info> active;
  {
    const Growing growing(device);  // so that no block is half backed
    const std::lock_guard lock(device.lock);
    size_t spare = device.backing->spare_bytes();
    if (device.retired_backing) spare += device.retired_backing->spare_bytes();
    device.pools.for_each([&](PrivatePool& pool) {
      spare += pool.mapped().stranded_bytes();
      if (!same(only, kNoPool) && !same(only, pool.id())) return;
      for (const Heap& heap : pool.heaps()) add_segments(heap, device.device, views);
    });
    if (same(only, kNoPool)) {
      for (const Heap& heap : device.heaps) add_segments(heap, device.device, views);
      if (spare > 0)
        views.push_back({{nullptr, spare, nullptr, kNoPool, 0, device.device, 0, 1}, {}});
    }
    active = active_blocks(device, only);
  }
  tile(views, std::move(active));
  return views;
}

std::optional<tessalloc_location> locate(Device& device, Address address) {
  const std::lock_guard lock(device.lock);
  const Block* block = device.ledger.live.find(address);
  if (!block) return std::nullopt;
  const Segment& segment = segment_of(*block);
  const bool plain = segment.kind == Segment::kPlain;
  return tessalloc_location{block->size,
                            block->requested,
                            plain ? pointer(segment.base) : nullptr,
                            plain ? segment.size : 0,
                            block->mark.stream->handle(),
                            segment.owner->pool(),
                            device.device};
}

std::vector<tessalloc_pool_info> list_pools(Device& device) {
  std::vector<tessalloc_pool_info> pools;
  const std::lock_guard lock(device.lock);
  device.pools.for_each([&](PrivatePool& pool) {
    pool.reserved().read(
        pools.emplace_back(tessalloc_pool_info{pool.id(), pool.users, {}}).reserved_bytes);
  });
  return pools;
}

}  // namespace tessalloc
