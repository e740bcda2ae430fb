#pragma once

#include <map>
#include <mutex>

#include "fixture.h"

namespace tessalloc {

// Rebuilds an allocator's state from the changes that it reports, and holds that against its
// snapshot and its figures. It must be made before the first request.
class Mirror {
 public:
  explicit Mirror(tessalloc_allocator* allocator) : allocator_(allocator) {
    const auto observe = [](void* self, const tessalloc_change* change) {
      static_cast<Mirror*>(self)->apply(*change);
    };
    const tessalloc_hooks hooks{observe, nullptr, nullptr, this};
    EXPECT_EQ(tessalloc_set_hooks(allocator, &hooks), TESSALLOC_OK);
  }
  ~Mirror() {
    const tessalloc_hooks none{};
    tessalloc_set_hooks(allocator_, &none);
  }
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  void check(int device) {
    struct Seen {
      Pages pages;
      Blocks blocks;
      size_t reserved = 0, tiled = 0;
    } seen;
    const auto segment = [](void* context, const tessalloc_segment_info* info) {
      Seen& so_far = *static_cast<Seen*>(context);
      so_far.reserved += info->bytes;
      if (info->address) mark(so_far.pages, info->address, info->bytes, true);
    };
    const auto block = [](void* context, const tessalloc_block_info* info) {
      Seen& so_far = *static_cast<Seen*>(context);
      so_far.tiled += info->bytes;
      if (info->state == TESSALLOC_BLOCK_FREE) return;
      so_far.blocks[info->address] = {info->requested_bytes, info->state};
    };
    const tessalloc_snapshot_visitor visitor{segment, block, &seen};
    ASSERT_EQ(tessalloc_snapshot(allocator_, device, {}, &visitor), TESSALLOC_OK);
    tessalloc_stats stats;
    tessalloc_get_stats(allocator_, device, &stats, sizeof stats);
    EXPECT_EQ(seen.reserved, static_cast<size_t>(stats.reserved_bytes[TESSALLOC_ALL].current +
                                                 stats.spilled_bytes.current));
    EXPECT_EQ(seen.tiled, seen.reserved);
    EXPECT_EQ(seen.pages, pages_[device]);
    EXPECT_EQ(seen.blocks, blocks_[device]);
  }

 private:
  using Pages = std::map<Address, bool>;  // the edges of backed memory, and whether it starts there
  using Blocks = std::map<void*, std::pair<size_t, tessalloc_block_state>>;

  static bool is(const Pages& pages, void* at, size_t bytes, bool backed) {
    const auto begin = reinterpret_cast<Address>(at);
    const auto next = pages.upper_bound(begin);
    return (next != pages.begin() && std::prev(next)->second) == backed &&
           (next == pages.end() || next->first >= begin + bytes);
  }

  static void mark(Pages& pages, void* at, size_t bytes, bool backed) {
    EXPECT_TRUE(is(pages, at, bytes, !backed));
    const auto begin = reinterpret_cast<Address>(at);
    if (!pages.erase(begin)) pages[begin] = backed;
    if (!pages.erase(begin + bytes)) pages[begin + bytes] = !backed;
  }

  void apply(const tessalloc_change& change) {
    const std::lock_guard lock(mutex_);
    Pages& pages = pages_[change.device];
    Blocks& blocks = blocks_[change.device];
    switch (change.action) {
      case TESSALLOC_ALLOCATED:
        EXPECT_TRUE(is(pages, change.address, change.bytes, true));
        EXPECT_TRUE(blocks.try_emplace(change.address, change.bytes, TESSALLOC_BLOCK_LIVE).second);
        break;
      case TESSALLOC_FREE_REQUESTED:
        EXPECT_EQ(blocks[change.address].second, TESSALLOC_BLOCK_LIVE);
        blocks[change.address].second = TESSALLOC_BLOCK_AWAITED;
        break;
      case TESSALLOC_FREE_COMPLETED:
        EXPECT_TRUE(is(pages, change.address, change.bytes, true));
        EXPECT_EQ(blocks[change.address], std::pair(change.bytes, TESSALLOC_BLOCK_AWAITED));
        blocks.erase(change.address);
        break;
      case TESSALLOC_SEGMENT_ALLOCATED:
      case TESSALLOC_SEGMENT_MAPPED:
        mark(pages, change.address, change.bytes, true);
        break;
      case TESSALLOC_SEGMENT_FREED:
      case TESSALLOC_SEGMENT_UNMAPPED:
        mark(pages, change.address, change.bytes, false);
        break;
    }
  }

  tessalloc_allocator* allocator_;
  std::mutex mutex_;
  std::map<int, Pages> pages_;
  std::map<int, Blocks> blocks_;
};

}  // namespace tessalloc
