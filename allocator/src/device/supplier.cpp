#include "device/supplier.h"

#include <algorithm>
#include <string>

#include "support/error.h"

namespace tessalloc {

// NOLINTNEXTLINE(misc-no-recursion): it tries again only after memory has been freed
Address Supplier::allocate(tessalloc_pool pool, size_t bytes, Stream& stream) {
  const Impatience impatience(offloader_.is_in_use() || budgets_.may_offload());
  if (const tessalloc_hooks hooks = hooks_.get(); hooks.collect) hooks.collect(hooks.context);
  if (offloader_.is_in_use()) {
    if (const Address address = offloader_.serve(pool, bytes, stream)) return address;
  }
  std::string cause;
  if (const Address address = attempt(pool, bytes, stream, Effort::kSpilling, cause))
    return address;
  if (const std::string moved = offloader_.explain_refusal(); !moved.empty()) {
    cause = cause.empty() ? moved : moved + ". " + cause;
  }
  // An adapter may hold a lock of its own during a pool's request.
  if (same(pool, kNoPool) && cycles_.before_refusal(bytes) > 0)
    return allocate(pool, bytes, stream);
  refusals_.throw_out_of_memory(bytes, cause, same(pool, kNoPool));
}

Address Supplier::attempt(tessalloc_pool pool, size_t bytes, Stream& stream, Effort effort,
                          std::string& cause) {
  const GrowthGuard growing(locks_.growth);
  effort_ = effort;
  const size_t before = holdings_.reserved();
  Block* block = nullptr;
  try {
    block = supply_past_a_shortage(pool, round_up(bytes, kAlignment), stream);
  } catch (const Error& error) {
    if (error.status() != TESSALLOC_OUT_OF_MEMORY) {
      abandon_request();
      throw;
    }
    cause = error.what();
  }
  if (!block && effort == Effort::kSpilling) {
    succeeds([&]() REQUIRES(growth_lock) {
      block = ask_driver_anyway(pool, round_up(bytes, kAlignment), stream);
    });
  }
  if (!block) {
    abandon_request();
    return 0;
  }
  if (holdings_.reserved() > before) postponed_.note_growth();
  const BlockGuard guard(locks_.blocks);
  ledger_.note_captures(work_.captures());
  return ledger_.hand_out_any(block, bytes);
}

// cuMemGetInfo leaves out what the driver can still find: page cache on Grace Hopper, and system
// memory under WSL2. The stock allocator gets that, since it never asks.
Block* Supplier::ask_driver_anyway(tessalloc_pool pool, size_t size, Stream& stream) {
  const size_t room = saturating_sub(holdings_.limit(), holdings_.reserved());
  const size_t least = plain_segment_sizes(size).back();
  if (least > room || !stream.gpu().driver.may_understate(least)) return nullptr;
  const bool is_common = same(pool, kNoPool);
  PrivatePool* holder = nullptr;
  {
    const BlockGuard guard(locks_.blocks);
    holder = is_common ? &pools_.retain(kOverflowPool, nullptr) : &pools_.in_use(pool);
    if (is_common) pools_.release(kOverflowPool);  // it stays while the growth lock is held
  }
  return holder->has_source() ? nullptr : holder->grow_plain(size, stream, room);
}

Block* Supplier::take_overflow(size_t size, Stream& stream) {
  PrivatePool* pool = pools_.find(kOverflowPool);
  return pool ? pool->take(size, stream) : nullptr;
}

size_t Supplier::keep_free() const {
  const bool uses_host = budgets_.may_offload() || budgets_.may_spill();
  return uses_host ? headroom_.beside_host() : headroom_.bytes();
}

void Supplier::abandon_request() {
  if (Paging* paging = memory_.paging()) paging->release.release_never_mapped();
}

Block* Supplier::supply_past_a_shortage(tessalloc_pool pool, size_t size, Stream& stream) {
  try {
    return supply(pool, size, stream);
  } catch (const DriverShortage&) {
    if (!work_.drain()) throw;
  }
  return supply(pool, size, stream);
}

Block* Supplier::supply(tessalloc_pool pool, size_t size, Stream& stream) {
  if (same(pool, kNoPool)) return supply_common(size, stream);
  PrivatePool* found = nullptr;
  {
    const BlockGuard guard(locks_.blocks);
    found = &pools_.in_use(pool);
  }
  return supply_private(*found, size, stream);
}

bool Supplier::could_ever_fit(const Request& request) {
  const size_t available = holdings_.free_on_device();
  const BlockGuard guard(locks_.blocks);
  const size_t reserved = holdings_.reserved();
  const size_t most = std::max(reserved, std::min(request.limit, reserved + available));
  // If a slab does not fit, its one cell still may.
  const size_t least = request.range == kSmallRange ? kAlignment : request.size;
  return ledger_.allocated_bytes() + least <= most + holdings_.spilled();
}

// Makes the attempt, and again after each wait that may free something. See Note [Waits].
template <class Attempt>
Block* Supplier::wait_until_served(const Request& request, Attempt&& attempt) {
  reclaimer_.gather(&request.stream, true);
  if (Block* block = attempt()) return block;
  // cuDNN probes with oversized requests, so do not wait when that could not make this one fit.
  if (!could_ever_fit(request)) return nullptr;
  // Other threads keep adding fences, so after some it is better to wait for all.
  constexpr int kMostFences = 128;
  for (int fences = 0; fences < kMostFences && reclaimer_.wait_for_oldest_fence(); ++fences) {
    reclaimer_.gather(&request.stream, true);
    if (Block* block = attempt()) return block;
  }
  // This reaches what has no fence, which with an old driver is all that other streams have freed.
  reclaimer_.wait_and_gather(&request.stream);
  return attempt();
}

Block* Supplier::supply_common(size_t size, Stream& stream) {
  Request request{range_for(size), size, stream, holdings_.limit()};
  request.may_unmap = !work_.in_capture(nullptr);
  if (effort_ == Effort::kSparing || (effort_ == Effort::kSpilling && budgets_.may_spill())) {
    request.keep_free = keep_free();
    const size_t owed = saturating_sub(request.keep_free, holdings_.free_on_device());
    if (owed > 0 && request.may_unmap) release_.give_back(owed, &stream);
  }
  Request whole_slab = request;
  if (size <= Arenas::kLargestCell) whole_slab.size = Arenas::slab_size(size);
  if (Block* block = supply_at_ease(whole_slab)) return cut_to_size(block, size);
  if (effort_ == Effort::kAtEase) return nullptr;
  {
    const BlockGuard guard(locks_.blocks);
    if (Block* block = take_overflow(size, stream)) return block;
  }

  request.urgent = whole_slab.urgent = true;
  Block* served = wait_until_served(request, [&]() REQUIRES(growth_lock) {
    Block* block = supply_urgently(request, whole_slab);
    if (block || !pools_.any_abandoned_memory() || !reclaimer_.may_free_plain(nullptr))
      return block;
    pools_.release_abandoned();
    return supply_urgently(request, whole_slab);
  });
  while (!served && !work_.in_capture(&stream) && !work_.is_stuck() && could_ever_fit(request) &&
         pools_.release_surplus(stream)) {
    served = supply_urgently(request, whole_slab);
  }
  return served || effort_ != Effort::kSpilling ? served
                                                : spill_or_take_headroom(request, whole_slab);
}

Block* Supplier::spill_or_take_headroom(Request request, Request whole_slab) {
  const auto take_headroom = [&]() REQUIRES(growth_lock) {
    if (request.keep_free == 0) return static_cast<Block*>(nullptr);
    request.keep_free = whole_slab.keep_free = 0;
    return supply_urgently(request, whole_slab);
  };
  try {
    if (Block* block = spill_.spill(request)) return block;
  } catch (const Error& error) {
    Block* block = error.status() == TESSALLOC_OUT_OF_MEMORY ? take_headroom() : nullptr;
    if (block) return block;
    throw;
  }
  return take_headroom();
}

// Uses what the device has finished with, and new pages short of the headroom.
Block* Supplier::supply_at_ease(Request request) {
  {
    const BlockGuard guard(locks_.blocks);
    thin_out_streams();
    if (Block* block = take_from_other_streams(request)) return block;
    request.allowance = allowance_for(request);
    const bool scarce = is_scarce(request);
    streams_.refresh(nullptr, false);
    ledger_.recycle_finished();
    // Blocks that stay with their streams keep last step's layout, which strands a percent or so.
    // Taking them all makes the other streams miss in turn, so that waits until memory is scarce.
    if (request.range == kLargeRange && scarce) heaps_[kLargeHeap].adopt_finished(request.stream);
    if (Block* block = take_from_other_streams(request)) return block;
  }
  request.keep_free = keep_free();
  return memory_.supply(request);
}

Block* Supplier::supply_urgently(Request request, const Request& whole_slab) {
  Block* block = memory_.supply(whole_slab);
  // With no page left for it or its slab, a small block still fits into a gap of either heap.
  if (!block && request.range == kSmallRange) {
    block = memory_.supply(request);
    request.range = kLargeRange;
    if (!block) block = memory_.supply(request);
  }
  if (block) return cut_to_size(block, request.size);
  const BlockGuard guard(locks_.blocks);
  if (request.size <= Arenas::kLargestCell) block = arenas_.take(request.size, request.stream);
  return block ? block : pools_.take_on_oom(request.size, request.stream);
}

// This saves a survey of every page, which would pack a little tighter.
Block* Supplier::take_from_other_streams(const Request& request) {
  if (is_scarce(request)) return nullptr;
  return heaps_[own_heap(request.range)].take_finished(request.size, request.stream);
}

void Supplier::thin_out_streams() {
  for (Heap& heap : heaps_) {
    if (!heap.is_crowded()) continue;
    arenas_.dissolve_empty_slabs();
    heap.disown_free_blocks(streams_.nobody());
  }
}

// A block that is larger than the request is a new slab.
Block* Supplier::cut_to_size(Block* block, size_t size) {
  if (block->size == size) return block;
  const BlockGuard guard(locks_.blocks);
  return arenas_.take_from_new_slab(block, size);
}

size_t Supplier::peak_with(const Request& request) const {
  return std::max(ledger_.provided_peak(), ledger_.common_bytes() + request.size);
}

size_t Supplier::allowance_for(const Request& request) {
  const size_t peak = peak_with(request);
  const RemapBudget::Totals totals{memory_.remapped_bytes(), memory_.remapped_pages(),
                                   ledger_.byte_turnover(), ledger_.allocation_turnover()};
  const bool pages_are_fine = PageSizes::are_fine(holdings_);
  holdings_.widen_slack(remap_budget_.settle(totals, peak, pages_are_fine), peak);
  return holdings_.with_slack(peak);
}

bool Supplier::is_scarce(const Request& request) const {
  return peak_with(request) > std::min(request.limit, holdings_.device_bytes()) / 2;
}

Block* Supplier::supply_private(PrivatePool& pool, size_t size, Stream& stream) {
  const Request request{range_for(size), size, stream, holdings_.limit()};
  if (Block* block = take_private(pool, size, stream)) return block;
  if (Block* block = pool.grow(size, stream, request.limit, keep_free())) return block;
  if (effort_ == Effort::kAtEase || !could_ever_fit(request)) return nullptr;

  Block* served = wait_until_served(request, [&]() REQUIRES(growth_lock) {
    if (Block* block = take_private(pool, size, stream)) return block;
    if (!work_.in_capture(&stream)) {
      release_.make_room(plain_segment_sizes(size).back() + keep_free(), &stream);
    } else if (Block* plain = pool.grow_if_plain_first(size, stream, request.limit)) {
      return plain;
    } else if (Block* loan = borrow(pool, size)) {
      return pool.add_borrowed(loan, size, stream);
    }
    return pool.grow(size, stream, request.limit, 0);
  });
  return served || work_.in_capture(&stream) ? served : pool.regrow(size, stream, request.limit);
}

Block* Supplier::take_private(PrivatePool& pool, size_t size, Stream& stream) {
  const BlockGuard guard(locks_.blocks);
  ledger_.recycle_finished();
  return pool.take(size, stream);
}

// Returns a common block for the pool to use as a segment, or null. See Note [Private pools].
Block* Supplier::borrow(PrivatePool& pool, size_t size) {
  if (!pool.can_borrow()) return nullptr;
  Stream* detached = nullptr;
  {
    const BlockGuard guard(locks_.blocks);
    detached = &streams_.detached();
  }
  Request request{kLargeRange, plain_segment_sizes(size).back(), *detached, holdings_.limit()};
  request.may_unmap = false;
  return memory_.supply(request);
}

}  // namespace tessalloc
