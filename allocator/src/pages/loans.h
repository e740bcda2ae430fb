// Note [Loans]
// Pages that stayed wherever they were last needed would break the large heap into islands, and
// every island strands part of a page at each end. So a large request that fits nowhere is placed
// in a heap of its own, on pages that it only borrows. Once they are idle again they go back to
// their origins, where they are still mapped. The large heap stays one dense range.
#pragma once

#include "blocks/heap.h"
#include "pages/page_table.h"

namespace tessalloc {

// It makes no driver call. A page without an origin becomes spare.
void return_lent_pages(CommonHeaps& heaps, PageTable& table) REQUIRES(growth_lock, block_lock);

}  // namespace tessalloc
