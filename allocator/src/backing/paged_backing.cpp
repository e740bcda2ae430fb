#include "backing/paged_backing.h"

#include <algorithm>
#include <array>
#include <limits>

#include "backing/loans.h"
#include "backing/segments.h"
#include "backing/spill.h"
#include "support/error.h"

namespace tessalloc {
namespace {

constexpr size_t kUnlimited = std::numeric_limits<size_t>::max() / 2;

// A job strands a few partly used pages, which should stay within 1% of the device; but each page
// costs driver calls, whatever its size.
constexpr size_t kPagesPerDevice = 900;
// Beyond this, a small job on a large device would reserve more than 5% too much.
constexpr size_t kLargestAutomaticPage = 20 * kMiB;

// An alias costs the driver a page table entry, and saves calls when its page comes back.
constexpr size_t kAliasesPerPage = 4;
constexpr size_t kAliasesAlwaysAllowed = 64;

}  // namespace

PagedBacking::~PagedBacking() {
  pages_.reset();
  for (Heap& heap : state_.heaps) {
    for (const Segment& segment : heap.segments()) {
      if (segment.kind != Segment::kMapped) continue;
      succeeds([&] { state_.driver.free_addresses(segment.base, segment.size); });
    }
  }
}

Block* PagedBacking::supply(const Request& wanted) {
  pages_for(wanted.limit);
  const Request request = bound_aliases(wanted);
  try {
    return find_and_back(request);
  } catch (const Error& error) {
    if (error.status() != TESSALLOC_OUT_OF_MEMORY || !request.may_unmap) throw;
  }
  // Mapping takes device memory too, for page tables. Make room, and grow only if there is no
  // choice.
  release_finished_pages(1, &request.stream);
  Request frugal = request;
  frugal.allowance = 0;
  return find_and_back(frugal);
}

PagedBacking::Choice PagedBacking::choose(const Request& request, const Survey& survey,
                                          size_t affordable) {
  PagePool& pages = *pages_;
  const auto find = [&](HeapId heap, Donors donors, size_t most_new_pages) {
    return find_window(request.size, heap, donors, most_new_pages, request.may_unmap, survey,
                       pages);
  };
  const size_t whole_pages = round_up(request.size, pages.page_size()) / pages.page_size();
  const size_t unavoidable = saturating_sub(whole_pages, survey.idle.size());
  const bool fits_at_new_addresses = unavoidable <= affordable;
  const HeapId own = own_heap(request.pool);

  // In place, where that takes no more new pages than is allowed, or than borrowing would.
  const size_t allowed =
      saturating_sub(request.allowance, pages.reserved_bytes()) / pages.page_size();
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
  const HeapId borrower = request.pool == kLargePool ? kLoanHeap : own;
  if (auto window = find(borrower, Donors::kAnyIdle, affordable)) return {window, {}};
  if (fits_at_new_addresses) return {{}, borrower};

  // A window between two live blocks shares their pages, and so needs up to two fewer.
  return {find(own, Donors::kAnyIdle, affordable), {}};
}

Block* PagedBacking::find_and_back(const Request& request) {
  PagePool& pages = *pages_;
  size_t affordable = kUnlimited;  // the driver is asked only once it matters
  for (;;) {
    // Other threads allocate and free whenever the lock is open, so each round starts afresh.
    std::unique_lock lock(state_.lock);
    repay_loans();
    Heap& heap = state_.heaps[own_heap(request.pool)];
    if (Block* block = heap.take(request.size, request.stream)) return block;
    const Survey survey(
        state_, pages, [&](const Mark& mark) { return request.can_use(mark); },
        request.smallest_seed());
    const auto [window, heap_to_extend] = choose(request, survey, affordable);
    if (!window && !heap_to_extend) return nullptr;
    if (window && window->new_pages == 0) {
      return back(request, *window, WindowPlan(*window, survey, pages), lock);
    }

    lock.unlock();
    if (affordable == kUnlimited) {
      affordable = state_.room(request.limit, request.keep_free) / pages.page_size();
      if (!window || affordable < window->new_pages) continue;
    }
    if (!window) {
      add_segment(*heap_to_extend, request.size);
      continue;
    }
    size_t created = 0;
    while (created < window->new_pages && pages.create(request.pool)) ++created;
    affordable = created < window->new_pages ? 0 : affordable - created;
  }
}

Block* PagedBacking::back(const Request& request, const Window& window, const WindowPlan& plan,
                          std::unique_lock<SpinLock>& lock) {
  PagePool& pages = *pages_;
  // What is not finished with is the stream's own, so the latest of those marks stands for all.
  Mark mark{&request.stream, 0};
  window.span.for_each_block(
      [&](const Block& block) { mark.tick = std::max(mark.tick, block.mark.tick); });
  for (const IdlePage& donor : plan.donors) mark.tick = std::max(mark.tick, donor.last_use.tick);
  Heap& heap = state_.heaps[window.span.segment().heap];
  const Claim claim = heap.claim(window.span);
  evict(state_, pages, plan.donors);

  lock.unlock();
  try {
    pages.unmap(plan.unmaps, &request.stream);
    pages.map(plan.maps, &request.stream);
  } catch (...) {
    // The donors stay spare, and return to their old addresses when those are next needed.
    lock.lock();
    heap.restore(claim);
    throw;
  }
  lock.lock();
  for (const auto* moves : {&plan.maps, &plan.returns}) {
    for (const auto& [place, page] : *moves) pages.move_home(*page, place);
  }
  return heap.fill(claim, request.size, mark);
}

Block* PagedBacking::spill(const Request& request, size_t budget) {
  PagePool& pages = pages_for(request.limit);
  const auto usable = [&](const Mark& mark) { return request.can_use(mark); };
  for (;;) {
    std::unique_lock lock(state_.lock);
    repay_loans();
    Survey survey(state_, pages, usable, 0, true);
    const auto find = [&](size_t most_new_pages) {
      return find_window(request.size, kLoanHeap, Donors::kAnyIdle, most_new_pages,
                         request.may_unmap, survey, pages);
    };
    const auto wanted = find(kUnlimited);
    if (!wanted) {
      lock.unlock();
      add_segment(kLoanHeap, request.size);
      continue;
    }
    const size_t lacking =
        wanted->new_pages - survey.admit_spilled(pages, usable, wanted->new_pages);
    if (const auto window = find(0))
      return back(request, *window, WindowPlan(*window, survey, pages), lock);
    lock.unlock();
    add_pages_for_spill(std::max<size_t>(lacking, 1), request.limit, budget);
  }
}

void PagedBacking::add_pages_for_spill(size_t count, size_t limit, size_t budget) {
  PagePool& pages = *pages_;
  while (count > 0 && state_.room(limit, 0) >= pages.page_size() && pages.create(kLargePool))
    --count;
  if (pages.spilled_bytes() + count * pages.page_size() > budget) {
    throw Error(TESSALLOC_OUT_OF_MEMORY, "its budget of " + format_size(budget) + " is too small");
  }
  for (; count > 0; --count) {
    if (!pages.create_on_host())
      throw Error(TESSALLOC_OUT_OF_MEMORY, "the host is short of memory too");
  }
}

void PagedBacking::release_idle_spill() { tessalloc::release_idle_spill(state_, *pages_); }

size_t PagedBacking::spilled_bytes_in_use() {
  return tessalloc::spilled_bytes_in_use(state_, *pages_);
}

void PagedBacking::return_spilled(size_t limit) { return_spill(state_, *pages_, limit); }

void PagedBacking::abandon_request() {
  if (pages_) succeeds([&] { pages_->release_unmapped(); });
}

void PagedBacking::repay_loans() { return_lent_pages(state_, *pages_); }

void PagedBacking::release_idle(size_t bytes) {
  if (!pages_) return;
  if (bytes < pages_->reserved_bytes()) {
    release_finished_pages(round_up(bytes, pages_->page_size()) / pages_->page_size(), nullptr);
    return;
  }
  if (pages_->spilled_bytes() > 0) release_idle_spill();
  release_finished_pages(kUnlimited, nullptr);
  pages_->unmap_finished(pages_->aliases(), nullptr);
  pages_->free_scratch_if_unmapped();
  free_unused_segments();
}

void PagedBacking::set_aside(size_t bytes) {
  if (pages_) evict_idle(round_up(bytes, pages_->page_size()) / pages_->page_size(), is_any);
}

size_t PagedBacking::largest_available(size_t limit) {
  PagePool& pages = pages_for(limit);
  const size_t affordable = state_.room(limit, 0) / pages.page_size();
  const std::lock_guard lock(state_.lock);
  const Survey survey(state_, pages, is_any, kLargestSmallBlock);
  size_t largest = (survey.idle.size() + affordable) * pages.page_size();
  for (const Span& span : survey.spans[kLargeHeap]) {
    span.for_each_block([&](const Block& block) {
      if (block.state == Block::kFree) largest = std::max(largest, block.size);
    });
  }
  return largest;
}

void PagedBacking::allow_peer(int peer) {
  if (pages_) pages_->allow_peer(peer);
}

std::vector<Extent> PagedBacking::extents(const Segment& segment, Address begin, Address end) {
  const size_t page_size = pages_->page_size();
  std::vector<Extent> found;
  for (Place place{&segment, (begin - segment.base) / page_size}; pages_->address(place) < end;
       ++place.index) {
    const Page& page = *pages_->slot(place).page;
    if (page.on_host)
      throw Error(TESSALLOC_UNSUPPORTED,
                  "this tensor has spilled to the host, and cannot be shared until it is back");
    found.push_back({pages_->address(place), page_size, page.handle});
  }
  return found;
}

size_t PagedBacking::spare_bytes() {
  return pages_ ? pages_->spare_count() * pages_->page_size() : 0;
}

size_t PagedBacking::choose_page_size(size_t limit) const {
  const size_t share = std::min(limit, state_.traits.total_bytes) / kPagesPerDevice;
  const size_t wanted =
      settings_.page_size ? settings_.page_size : std::clamp(share, kMiB, kLargestAutomaticPage);
  return round_up(wanted, state_.traits.granularity);
}

PagePool& PagedBacking::pages_for(size_t limit) {
  if (!pages_) pages_.emplace(state_, choose_page_size(limit));
  return *pages_;
}

void PagedBacking::add_segment(HeapId heap, size_t request_size) {
  // Large enough that nearly every job stays in one segment for each heap.
  const size_t total = state_.traits.total_bytes;
  const std::array<size_t, kHeaps> ample = {total / 8, 2 * total, kAliasesPerPage * total};
  const Segment segment = reserve_segment(state_, request_size, ample[heap], pages_->page_size());
  const std::lock_guard lock(state_.lock);
  state_.heaps[heap].add_segment(segment);
}

void PagedBacking::free_unused_segments() {
  for (Heap& heap : state_.heaps) {
    for (auto next = heap.segments().begin(); next != heap.segments().end();) {
      const Segment& segment = *next++;
      if (!pages_->forget_if_unmapped(segment)) continue;
      state_.tally(&Tallies::driver_calls);
      state_.driver.free_addresses(segment.base, segment.size);
      const std::lock_guard lock(state_.lock);
      heap.remove_segment(segment);
    }
  }
}

Request PagedBacking::bound_aliases(Request request) {
  PagePool& pages = *pages_;
  const size_t bound = kAliasesPerPage * pages.page_count() + kAliasesAlwaysAllowed;
  if (pages.alias_count() <= bound) return request;

  if (request.may_unmap) {
    std::vector<Place> aliases = pages.aliases();
    std::sort(aliases.begin(), aliases.end(), [&](Place a, Place b) {
      return pages.slot(a).stale_since < pages.slot(b).stale_since;
    });
    // A quarter at a time, since each unmapping may stall the host.
    aliases.resize(aliases.size() - bound * 3 / 4);
    pages.unmap_finished(aliases, &request.stream);
  }
  // Marks stay unfinished this long behind a stuck stream, or with an old driver. New pages are
  // then better than further aliases, and in the end the page tables count as full.
  if (pages.alias_count() > 2 * bound) request.allowance = kUnlimited;
  request.may_borrow = pages.alias_count() <= 8 * bound;
  return request;
}

void PagedBacking::evict_idle(size_t most, const Heap::Usable& usable) {
  const std::lock_guard lock(state_.lock);
  Survey survey(state_, *pages_, usable, 0);
  std::sort(survey.idle.begin(), survey.idle.end(), sooner_released);
  survey.idle.resize(std::min(survey.idle.size(), most));
  evict(state_, *pages_, survey.idle);
}

void PagedBacking::release_finished_pages(size_t most, const Stream* caller) {
  PagePool& pages = *pages_;
  evict_idle(most, is_finished);
  // Pages that stay keep their aliases.
  std::vector<Place> aliases = pages.aliases();
  const auto stays = [&](Place place) { return pages.slot(place).page->home.has_value(); };
  aliases.erase(std::remove_if(aliases.begin(), aliases.end(), stays), aliases.end());
  pages.unmap_finished(aliases, caller);
  pages.release_unmapped();
}

}  // namespace tessalloc
