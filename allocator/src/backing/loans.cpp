#include "backing/loans.h"

#include <vector>

namespace tessalloc {
namespace {

// The whole pages in each free block, with its mark.
std::vector<std::pair<Span, Mark>> idle_loans(const Heap& heap, size_t page_size) {
  std::vector<std::pair<Span, Mark>> loans;
  heap.for_each_free_block(page_size, [&](Block* block) {
    const Address base = block->segment->base;
    const Span pages{block, base + round_up(block->address - base, page_size),
                     base + round_down(block->end() - base, page_size)};
    if (pages.begin < pages.end) loans.emplace_back(pages, block->mark);
  });
  return loans;
}

}  // namespace

void return_lent_pages(DeviceState& state, PagePool& pool) {
  const size_t page_size = pool.page_size();
  Heap& borrower = state.heaps[kLoanHeap];
  for (const auto& [span, mark] : idle_loans(borrower, page_size)) {
    const Segment& segment = span.segment();
    borrower.vacate(borrower.claim(span));
    for (Address at = span.begin; at < span.end; at += page_size) {
      Page& page = *pool.slot({&segment, (at - segment.base) / page_size}).page;
      pool.evict(page, mark);
      if (!page.origin) continue;
      Heap& lender = state.heaps[page.origin->segment->heap];
      const Address origin = pool.address(*page.origin);
      const Claim claim = lender.claim({lender.hole_at(origin), origin, origin + page_size});
      lender.give(lender.fill(claim, page_size, mark));
      pool.move_home(page, *page.origin);
    }
  }
}

}  // namespace tessalloc
