#include "device/access.h"

#include <algorithm>

#include "backing/plain_backing.h"
#include "device/release.h"
#include "support/error.h"

namespace tessalloc {

void allow_peer(Device& device, int peer) {
  const Growing growing(device);
  std::vector<int>& accessors = device.accessors;
  if (std::find(accessors.begin(), accessors.end(), peer) != accessors.end()) return;
  device.backing->allow_peer(peer);
  if (device.retired_backing) device.retired_backing->allow_peer(peer);
  device.pools.for_each([&](PrivatePool& pool) { pool.mapped().allow_peer(peer); });
  device.imports.allow_peer(peer);
  accessors.push_back(peer);
}

std::optional<Exported> export_block(Device& device, Address address) {
  const Growing growing(device);
  std::unique_lock lock(device.lock);
  Block* block = device.ledger.live.find(address);
  if (!block) return std::nullopt;
  const Segment* segment = &segment_of(*block);
  if (segment->kind == Segment::kPlain) {
    throw Error(TESSALLOC_UNSUPPORTED, "plain memory is shared with cuIpcGetMemHandle");
  }
  if (!device.traits.exportable) {
    throw Error(TESSALLOC_UNSUPPORTED,
                "this device cannot share mapped memory with another process. Allocate what is "
                "shared in a torch.cuda.MemPool, or set TESSALLOC_CONF=segments:plain");
  }
  block->exported = true;
  const Address end = block->end();
  if (segment->loan) segment = segment->loan->segment;
  lock.unlock();

  Backing& paged = device.retired_backing ? *device.retired_backing : *device.backing;
  PrivatePool* pool = device.pools.find(segment->owner->pool());
  const std::vector<Extent> pages =
      pool ? pool->mapped().extents(address, end) : paged.extents(*segment, address, end);
  return Exported{device.exports.add(address, pages), address - pages.front().address};
}

void stop_remapping(Device& device) {
  empty_cache(device);  // or its idle pages would stay for good
  const Growing growing(device);
  if (std::exchange(device.stationary, true) || !device.mapped) return;
  auto plain = std::make_unique<PlainBacking>(device);
  const std::lock_guard lock(device.lock);
  for (Heap& heap : device.heaps) heap.close_holes();
  device.retired_backing = std::exchange(device.backing, std::move(plain));
}

}  // namespace tessalloc
