#include "device/requests.h"

#include <sstream>

#include "support/error.h"

namespace tessalloc {
namespace {

Block* claim_at(Heap& heap, Address address, size_t size, Stream& caller) REQUIRES(block_lock) {
  const auto span = heap.free_span(address, address + size);
  if (!span) return nullptr;
  Stream& owner = span->segment().stream ? *span->segment().stream : caller;
  bool ready = true;
  span->for_each_block([&](const Block& block) REQUIRES(block_lock) {
    ready &= block.mark.stream == &owner || block.mark.finished();
  });
  return ready ? heap.fill(heap.claim(*span), size, owner.mark()) : nullptr;
}

}  // namespace

inline Block* Requests::take_cached(size_t size, Stream& stream) {
  if (size <= Arenas::kLargestCell) return arenas_.take(size, stream);
  if (size <= kLargestSmallBlock) return heaps_[kSmallHeap].take(size, stream);
  if (ledger_.idle_loan_size()) {
    if (Block* block = renew_or_repay_loans(size, stream)) return block;
  }
  return heaps_[kLargeHeap].take(size, stream);
}

// A loop around one temporary keeps its loan, and any other large request ends it. See Note
// [Loans].
Block* Requests::renew_or_repay_loans(size_t size, Stream& stream) {
  if (size == ledger_.idle_loan_size() && holdings_.spilled() == 0) {
    if (Block* block = heaps_[kLoanHeap].take(size, stream)) return block;
  }
  // A cached request must not wait for another thread's driver calls.
  locks_.growth.run_if_free([&]() REQUIRES(growth_lock, block_lock) {
    repay_loans();
    ledger_.note_loans_repaid();
  });
  return nullptr;
}

void Requests::repay_loans() {
  if (Paging* paging = memory_.paging()) paging->heaps.repay_loans();
}

Address Requests::allocate(size_t bytes, tessalloc_stream stream) {
  if (bytes > kLargestSize) refusals_.throw_out_of_memory(bytes, "");
  if (Gpu& gpu = streams_.home(); gpu.captures.may_include(stream.handle)) {
    const tessalloc_pool pool = foreign_.pool_for(gpu, stream.handle);
    if (!same(pool, kNoPool)) return allocate_in_pool(pool, bytes, stream);
  }
  Stream* owner = nullptr;
  Address address = 0;
  {
    const BlockGuard guard(locks_.blocks);
    owner = &streams_.get(stream);
    if (!ledger_.deferred().empty()) ledger_.recycle_finished();
    ledger_.note_captures(streams_.home().captures);
    ledger_.prepare_to_hand_out();
    if (Block* block = take_cached(round_up(bytes, kAlignment), *owner)) {
      address = ledger_.hand_out(block, bytes);
      if (!postponed_.is_headroom_due(Headroom::kAllocation)) return address;
    }
  }
  if (!address) return supplier_.allocate(kNoPool, bytes, *owner);
  postponed_.restore_headroom(Headroom::kAllocation);
  return address;
}

Address Requests::allocate_in_pool(tessalloc_pool pool, size_t bytes, tessalloc_stream stream) {
  if (bytes > kLargestSize) refusals_.throw_out_of_memory(bytes, "");
  Stream* owner = nullptr;
  {
    const BlockGuard guard(locks_.blocks);
    owner = &streams_.get(stream);
    ledger_.recycle_finished();
    PrivatePool& found = pools_.in_use(pool);
    found.in_graph = found.in_graph || owner->capturing();
    if (Block* block = found.take(round_up(bytes, kAlignment), *owner))
      return ledger_.hand_out_any(block, bytes);
  }
  return supplier_.allocate(pool, bytes, *owner);
}

Block* Requests::take_at(tessalloc_pool pool, Address address, size_t size, Stream& stream) {
  ledger_.recycle_finished(SIZE_MAX);
  const auto take_from = [&](auto& heaps) REQUIRES(block_lock) {
    Block* block = nullptr;
    for (Heap& heap : heaps) block = block ? block : claim_at(heap, address, size, stream);
    return block;
  };
  if (!same(pool, kNoPool)) {
    PrivatePool& found = pools_.in_use(pool);
    found.in_graph = found.in_graph || stream.capturing();
    return take_from(found.heaps());
  }
  if (Block* cell = arenas_.take_at(address, size, stream)) return cell;
  arenas_.dissolve_empty_slabs();
  if (Block* block = take_from(heaps_)) return block;
  repay_loans();
  return take_from(heaps_);
}

Address Requests::allocate_at(tessalloc_pool pool, Address address, size_t bytes,
                              tessalloc_stream stream) {
  if (address % kAlignment == 0 && bytes <= kLargestSize && address + 2 * bytes > address) {
    const GrowthGuard growing(locks_.growth);
    Stream* owner = nullptr;
    for (const bool other_streams_may_use_it : {false, true}) {
      if (other_streams_may_use_it) reclaimer_.wait_for_all_marks(owner);
      const BlockGuard guard(locks_.blocks);
      owner = &streams_.get(stream);
      Block* block = take_at(pool, address, round_up(bytes, kAlignment), *owner);
      if (block) return ledger_.hand_out_any(block, bytes);
    }
  }
  std::ostringstream text;
  text << "Could not allocate CUDA storage at exact address " << reinterpret_cast<void*>(address)
       << ": it must be aligned to " << kAlignment << " bytes, and the " << bytes
       << " bytes from there must be cached and free in the pool in use";
  throw Error(TESSALLOC_INVALID_ARGUMENT, text.str());
}

inline bool Requests::let_go(Block* block, tessalloc_pool foreign) {
  const bool in_graph = !same(foreign, kNoPool) || (streams_.home().captures.is_any_announced() &&
                                                    segment_of(*block).heap < kHeaps &&
                                                    DeferredFrees::used_in_capture(*block));
  in_graph ? pools_.hold(block, foreign) : ledger_.let_go(block);
  return postponed_.is_headroom_due(Headroom::kFree);
}

tessalloc_pool Requests::foreign_pool_using(Address address) {
  Gpu& gpu = streams_.home();
  std::vector<StreamHandle> users;
  {
    const BlockGuard guard(locks_.blocks);
    const Block* block = ledger_.find(address);
    if (!block || segment_of(*block).heap >= kHeaps) return kNoPool;
    // A stream that is not persistent may be gone, unless a capture on it is under way.
    const auto add = [&](const Stream& user) REQUIRES(block_lock) {
      const bool exists = user.persistent() || gpu.captures.began_on(user.handle());
      if (exists && &user.gpu() == &gpu && user.handle()) users.push_back(user.handle());
    };
    add(*block->mark.stream);
    for (const StreamUse* use = block->uses; use; use = use->next) add(*use->stream);
  }
  tessalloc_pool pool = kNoPool;
  for (StreamHandle user : users) {
    if (same(pool, kNoPool)) succeeds([&] { pool = foreign_.pool_for(gpu, user); });
  }
  return pool;
}

bool Requests::deallocate(Address address) {
  const Captures& captures = streams_.home().captures;
  const bool may_be_foreign = captures.is_any_seen() && !captures.is_any_announced();
  const tessalloc_pool foreign = may_be_foreign ? foreign_pool_using(address) : kNoPool;
  Block* exported = nullptr;
  {
    const BlockGuard guard(locks_.blocks);
    Block* block = ledger_.take_back(address);
    if (!block) return false;
    if (std::exchange(block->exported, false)) {
      exported = block;
    } else if (!let_go(block, foreign)) {
      return true;
    }
  }
  if (exported) {
    exports_.remove(address);
    const BlockGuard guard(locks_.blocks);
    if (!let_go(exported, foreign)) return true;
  }
  postponed_.restore_headroom(Headroom::kFree);
  return true;
}

bool Requests::record_stream(Address address, Gpu& streams_gpu, tessalloc_stream stream) {
  const BlockGuard guard(locks_.blocks);
  Block* block = ledger_.find(address);
  if (block) ledger_.record_use(block, streams_.get(streams_gpu, stream));
  return block != nullptr;
}

}  // namespace tessalloc
