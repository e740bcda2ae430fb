#include "pages/loans.h"

#include <vector>

namespace tessalloc {
namespace {

// The whole pages in each free block, with its mark.
std::vector<std::pair<Span, Mark>> idle_loans(const Heap& heap, size_t page_size)
    REQUIRES(block_lock) {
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

void return_lent_pages(CommonHeaps& heaps, PageTable& table) {
  const size_t page_size = table.page_size();
  Heap& borrower = heaps[kLoanHeap];
  for (const auto& [span, mark] : idle_loans(borrower, page_size)) {
    const Segment& segment = span.segment();
    borrower.vacate(borrower.claim(span));
    for (Address at = span.begin; at < span.end; at += page_size) {
      Page& page = *table.slot({&segment, (at - segment.base) / page_size}).page;
      table.evict(page, mark);
      if (!page.origin) continue;
      Heap& lender = heaps[page.origin->segment->heap];
      const Address origin = table.address(*page.origin);
      const Claim claim = lender.claim({lender.hole_at(origin), origin, origin + page_size});
      lender.give(lender.fill(claim, page_size, mark));
      table.move_home(page, *page.origin);
    }
  }
}

}  // namespace tessalloc
