#pragma once

#include <array>
#include <vector>

#include "blocks/heap.h"
#include "pages/page_table.h"

namespace tessalloc {

struct IdlePage {
  Page* page;
  Block* first;      // at or below the page's home; null for a spare page
  size_t run_pages;  // how many idle pages lie side by side with it
  Mark last_use;
};

// Spare pages first, then those of the shortest runs, which serve the fewest requests where they
// are. A run is eaten from its top, so that the rest of it stays in one piece.
bool better_donor(const IdlePage& a, const IdlePage& b);

// What is there to build with: the unused spans of the heaps, and the pages that hold nothing.
// It is valid while both locks are held and no block merges.
struct Survey {
  // Also sets each page's `idle`.
  Survey(const CommonHeaps& heaps, PageTable& table, Stream& nobody, const Heap::Usable& usable,
         size_t smallest_seed, bool for_spilling) REQUIRES(growth_lock, block_lock);

  // Adds up to `count` spare host-located pages, and returns how many.
  size_t admit_spilled(PageTable& table, const Heap::Usable& usable, size_t count)
      REQUIRES(growth_lock, block_lock);

  bool spilling;  // otherwise host-located pages are left alone
  std::array<std::vector<Span>, kHeaps> spans;
  std::vector<IdlePage> idle;
  size_t spares = 0;
};

}  // namespace tessalloc
