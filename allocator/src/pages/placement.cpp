#include "pages/placement.h"

#include <algorithm>

#include "support/error.h"

namespace tessalloc {

Block* Placement::supply(Request request) {
  // Aliases pile up behind a stuck stream, or with an old driver. New pages are then better than
  // further aliases, and in the end the page tables count as full.
  if (request.may_unmap) release_.unmap_oldest_aliases(&request.stream);
  if (table_.alias_count() > 2 * release_.alias_bound()) request.allowance = kUnlimited;
  request.may_borrow = table_.alias_count() <= 8 * release_.alias_bound();
  try {
    return find_and_back(request);
  } catch (const Error& error) {
    if (error.status() != TESSALLOC_OUT_OF_MEMORY || !request.may_unmap) throw;
  }
  // Mapping takes device memory too, for page tables. So make room, and grow only if there is no
  // choice.
  release_.release_finished_pages(1, &request.stream);
  request.allowance = 0;
  return find_and_back(request);
}

Placement::Choice Placement::choose(const Request& request, const Survey& survey,
                                    size_t affordable) {
  const auto find = [&](HeapId heap, Donors donors, size_t most_new_pages)
                        REQUIRES(growth_lock, block_lock) {
                          return find_window(request.size, heap, donors, most_new_pages,
                                             request.may_unmap, survey, table_);
                        };
  const size_t whole_pages = table_.pages_for(request.size);
  const size_t unavoidable = saturating_sub(whole_pages, survey.idle.size());
  const bool fits_at_new_addresses = unavoidable <= affordable;
  const HeapId own = own_heap(request.range);

  // In place, where that takes no more new pages than is allowed, or than borrowing would.
  const size_t allowed =
      saturating_sub(request.allowance, table_.reserved_bytes()) / table_.page_size();
  if (auto window =
          find(own, Donors::kSpare, std::min(affordable, std::max(allowed, unavoidable)))) {
    return {window, {}};
  }
  const auto& spans = survey.spans[own];
  const auto is_long_enough = [&](const Span& span) { return span.size() >= request.size; };
  if (fits_at_new_addresses && std::none_of(spans.begin(), spans.end(), is_long_enough)) {
    return {{}, own};
  }

  if (!request.may_borrow) return {};
  const HeapId borrower = request.range == kLargeRange ? kLoanHeap : own;
  if (auto window = find(borrower, Donors::kAnyIdle, affordable)) return {window, {}};
  if (fits_at_new_addresses) return {{}, borrower};

  // A window between two live blocks shares their pages, and so needs up to two fewer.
  return {find(own, Donors::kAnyIdle, affordable), {}};
}

Block* Placement::find_and_back(const Request& request) {
  size_t affordable = kUnlimited;  // the driver is asked only once it matters
  for (;;) {
    // Other threads allocate and free whenever the lock is open, so each round starts afresh.
    Choice choice;
    std::optional<ClaimedWindow> claimed;
    {
      const BlockGuard guard(lock_);
      heaps_.repay_loans();
      if (Block* block = heaps_.take(request)) return block;
      const Survey survey = heaps_.survey(request.usable(), request.smallest_seed());
      choice = choose(request, survey, affordable);
      if (choice.window && choice.window->new_pages == 0) {
        claimed = heaps_.claim(request, *choice.window, survey);
      }
    }
    if (claimed) return heaps_.back(request, *claimed);
    const auto& [window, heap_to_extend] = choice;
    if (!window && !heap_to_extend) return nullptr;

    if (affordable == kUnlimited) {
      affordable = holdings_.room(request.limit, request.keep_free) / table_.page_size();
      if (!window || affordable < window->new_pages) continue;
    }
    if (!window) {
      heaps_.add_segment(*heap_to_extend, request.size);
      continue;
    }
    size_t created = 0;
    while (created < window->new_pages && table_.create(request.range)) ++created;
    affordable = created < window->new_pages ? 0 : affordable - created;
  }
}

size_t Placement::largest_available(size_t limit) {
  const size_t affordable = holdings_.room(limit, 0) / table_.page_size();
  const BlockGuard guard(lock_);
  const Survey survey = heaps_.survey(is_any, kLargestSmallBlock);
  size_t largest = (survey.idle.size() + affordable) * table_.page_size();
  for (const Span& span : survey.spans[kLargeHeap]) {
    span.for_each_block([&](const Block& block) {
      if (block.state == Block::kFree) largest = std::max(largest, block.size);
    });
  }
  return largest;
}

}  // namespace tessalloc
