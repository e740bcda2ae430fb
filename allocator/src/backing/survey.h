#pragma once

#include <array>
#include <vector>

#include "backing/page_pool.h"
#include "blocks/heap.h"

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

// Spare pages first, then those of the large heaps from the top down, so that what stays is dense.
bool sooner_released(const IdlePage& a, const IdlePage& b);

// What is there to build with: the unused spans of the heaps, and the pages that hold nothing.
// It is valid while the device's lock is held and no block merges.
struct Survey {
  // Also sets each page's `idle`.
  Survey(DeviceState& state, PagePool& pool, const Heap::Usable& usable, size_t smallest_seed,
         bool for_spilling = false);

  // Adds up to `count` spare host-located pages, and returns how many.
  size_t admit_spilled(PagePool& pool, const Heap::Usable& usable, size_t count);

  bool spilling;  // otherwise host-located pages are left alone
  std::array<std::vector<Span>, kHeaps> spans;
  std::vector<IdlePage> idle;
  size_t spares = 0;
};

// Takes idle pages from their homes, which become holes. Spare ones stay as they are.
// The survey is invalid afterwards.
void evict(DeviceState& state, PagePool& pool, const std::vector<IdlePage>& pages);

}  // namespace tessalloc
