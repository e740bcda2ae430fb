// Note [Spill]
// A request that does not fit goes into the loan heap, on every idle page of the device and on
// host-located pages for the rest. Those are all of the usual size. They have no origin, so they
// become spare as soon as they are idle, and surveys leave them out unless the request is spilling.
// A page that still holds something is brought back by copying it to a page of the device and
// mapping that in its place.
#pragma once

#include <vector>

#include "pages/page_release.h"
#include "pages/paged_heaps.h"

namespace tessalloc {

// Places a request on host-located pages, and moves such pages back. SpillPolicy decides when.
class HostPages {
 public:
  HostPages(BlockLock& lock, Driver& driver, PageTable& table, const PageSizes& sizes,
            PagedHeaps& heaps, PageRelease& release, Holdings& holdings, Tallies& tallies)
      : lock_(lock),
        driver_(driver),
        table_(table),
        sizes_(sizes),
        heaps_(heaps),
        release_(release),
        holdings_(holdings),
        tallies_(tallies) {}

  // A taken block, with up to `budget` bytes on the host in all. Otherwise it throws the reason.
  Block* supply(const Request& request, size_t budget) REQUIRES(growth_lock) EXCLUDES(block_lock);

  size_t bytes_in_use() REQUIRES(growth_lock) EXCLUDES(block_lock);

  // No work may be pending or be submitted meanwhile, on any device that can reach these pages.
  // If it throws, the next call goes on where it stopped.
  void move_to_device(size_t limit, size_t keep_free) REQUIRES(growth_lock) EXCLUDES(block_lock);

 private:
  // Returns null unless there is room for at least `least` bytes.
  Page* create_on_device(size_t least, size_t limit, size_t keep_free) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  void add_pages(size_t bytes, const Request& request, size_t budget) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  std::vector<Page*> spare_device_pages(size_t count, size_t limit, size_t keep_free)
      REQUIRES(growth_lock) EXCLUDES(block_lock);
  void map_either(Page& old, Page& fresh) REQUIRES(growth_lock) EXCLUDES(block_lock);
  void replace(Page& spilled, Page& fresh) REQUIRES(growth_lock) EXCLUDES(block_lock);

  BlockLock& lock_;
  Driver& driver_;
  PageTable& table_ GUARDED_BY(growth_lock);
  const PageSizes& sizes_ GUARDED_BY(growth_lock);
  PagedHeaps& heaps_;
  PageRelease& release_;
  Holdings& holdings_;
  Tallies& tallies_;
};

}  // namespace tessalloc
