#include "device/access.h"

#include <algorithm>

#include "support/error.h"

namespace tessalloc {

void Access::allow_peer(int peer) {
  const GrowthGuard growing(blocks_.locks.growth);
  backing_.mapper.allow_peer(peer);
}

void Access::stop_remapping() {
  release_.empty_cache();  // or its idle pages would stay for good
  const GrowthGuard growing(blocks_.locks.growth);
  backing_.common.stop_remapping();
}

bool Access::is_mapped(Address address) {
  const GrowthGuard growing(blocks_.locks.growth);
  return !backing_.mapper.extents(address, address + 1).empty();
}

size_t Access::mark_exported(Address address) {
  const BlockGuard guard(blocks_.locks.blocks);
  Block* block = blocks_.ledger.find(address);
  if (!block) return 0;
  if (segment_of(*block).kind == Segment::kPlain) {
    throw Error(TESSALLOC_UNSUPPORTED, "plain memory is shared with cuIpcGetMemHandle");
  }
  if (!is_exportable_) {
    throw Error(TESSALLOC_UNSUPPORTED,
                "this device cannot share mapped memory with another process. Allocate what is "
                "shared in a torch.cuda.MemPool, or set TESSALLOC_CONF=segments:plain");
  }
  block->exported = true;
  return block->size;
}

std::optional<Exported> Access::export_block(Address address) {
  const GrowthGuard growing(blocks_.locks.growth);
  const size_t size = mark_exported(address);
  if (size == 0) return std::nullopt;
  const std::vector<Extent> pages = backing_.mapper.extents(address, address + size);
  if (std::any_of(pages.begin(), pages.end(), [](const Extent& page) { return page.on_host; })) {
    throw Error(TESSALLOC_UNSUPPORTED,
                "this tensor has spilled to the host, and cannot be shared until it is back");
  }
  return Exported{backing_.exports.add(address, pages), address - pages.front().address};
}

Address Access::open_import(const Ticket& ticket) {
  const GrowthGuard growing(blocks_.locks.growth);
  return backing_.imports.open(ticket);
}

void Access::close_import(Address base) {
  const GrowthGuard growing(blocks_.locks.growth);
  backing_.imports.close(base);
}

}  // namespace tessalloc
