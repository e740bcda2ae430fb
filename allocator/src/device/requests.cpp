#include "device/requests.h"

#include <sstream>

#include "device/growth.h"
#include "device/out_of_memory.h"
#include "device/postponed_release.h"
#include "device/waits.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// A loop around one temporary keeps its loan; any other large request ends it. See Note [Loans].
Block* renew_or_repay_loans(Device& device, size_t size, Stream& stream) {
  if (size == device.ledger.idle_loan_size && device.spilled_bytes.current() == 0) {
    if (Block* block = device.heaps[kLoanHeap].take(size, stream)) return block;
  }
  // Out of lock order, and a cached request must not wait for the driver: so only if it is free.
  if (const std::unique_lock growth(device.growth, std::try_to_lock); growth) {
    device.backing->repay_loans();
    device.ledger.idle_loan_size = 0;
  }
  return nullptr;
}

inline Block* take_cached(Device& device, size_t size, Stream& stream) {
  if (size <= Arenas::kLargestCell) return device.ledger.arenas.take(size, stream);
  if (size <= kLargestSmallBlock) return device.heaps[kSmallHeap].take(size, stream);
  if (device.ledger.idle_loan_size) {
    if (Block* block = renew_or_repay_loans(device, size, stream)) return block;
  }
  return device.heaps[kLargeHeap].take(size, stream);
}

[[gnu::noinline]] void let_go_carefully(Device& device, Block* block,
                                        std::unique_lock<SpinLock>& lock) {
  DeferredFrees::mark_uses(block);
  if (std::exchange(block->exported, false)) {
    lock.unlock();
    device.exports.remove(block->address);
    lock.lock();
  }
  const bool in_graph = device.driver.captures > 0 && segment_of(*block).heap < kHeaps &&
                        DeferredFrees::used_in_capture(*block);
  in_graph ? device.pools.hold(block) : device.ledger.let_go(block);
}

Block* claim_at(Heap& heap, Address address, size_t size, Stream& caller) {
  const auto span = heap.free_span(address, address + size);
  if (!span) return nullptr;
  Stream& owner = span->segment().stream ? *span->segment().stream : caller;
  bool ready = true;
  span->for_each_block(
      [&](const Block& block) { ready &= block.mark.stream == &owner || block.mark.finished(); });
  return ready ? heap.fill(heap.claim(*span), size, owner.mark()) : nullptr;
}

Block* take_at(Device& device, tessalloc_pool pool, Address address, size_t size, Stream& stream) {
  device.ledger.recycle_finished(SIZE_MAX);
  const auto take_from = [&](auto& heaps) {
    Block* block = nullptr;
    for (Heap& heap : heaps) block = block ? block : claim_at(heap, address, size, stream);
    return block;
  };
  if (!same(pool, kNoPool)) {
    PrivatePool& found = device.pools.in_use(pool);
    found.in_graph = found.in_graph || stream.capturing();
    return take_from(found.heaps());
  }
  if (Block* cell = device.ledger.arenas.take_at(address, size, stream)) return cell;
  device.ledger.arenas.dissolve_empty_slabs();
  if (Block* block = take_from(device.heaps)) return block;
  device.backing->repay_loans();
  return take_from(device.heaps);
}

}  // namespace

Address allocate(Device& device, size_t bytes, tessalloc_stream stream) {
  if (bytes > kLargestSize) throw_out_of_memory(device, bytes, "");
  Ledger& ledger = device.ledger;
  std::unique_lock lock(device.lock);
  Stream& owner = device.streams.get(device.driver, stream);
  if (!ledger.deferred.empty()) ledger.recycle_finished();
  ledger.live.reserve_one();
  Block* block = take_cached(device, round_up(bytes, kAlignment), owner);
  if (!block) {
    lock.unlock();
    return allocate_uncached(device, bytes, owner);
  }
  const Address address = ledger.hand_out(block, bytes);
  if (device.headroom.owed()) restore_headroom_if_due(device, Headroom::kAllocation, lock);
  return address;
}

Address allocate_in_pool(Device& device, tessalloc_pool pool, size_t bytes,
                         tessalloc_stream stream) {
  if (bytes > kLargestSize) throw_out_of_memory(device, bytes, "");
  std::unique_lock lock(device.lock);
  Stream& owner = device.streams.get(device.driver, stream);
  device.ledger.recycle_finished();
  PrivatePool& found = device.pools.in_use(pool);
  found.in_graph = found.in_graph || owner.capturing();
  if (Block* block = found.take(round_up(bytes, kAlignment), owner)) {
    return device.ledger.hand_out_any(block, bytes);
  }
  lock.unlock();
  return allocate_uncached_in_pool(device, pool, bytes, owner);
}

Address allocate_at(Device& device, tessalloc_pool pool, Address address, size_t bytes,
                    tessalloc_stream stream) {
  if (address % kAlignment == 0 && bytes <= kLargestSize && address + 2 * bytes > address) {
    const size_t size = round_up(bytes, kAlignment);
    const Growing growing(device);
    std::unique_lock lock(device.lock);
    Stream& owner = device.streams.get(device.driver, stream);
    Block* block = take_at(device, pool, address, size, owner);
    if (!block) {  // other streams may still be using it
      lock.unlock();
      wait_for_all_marks(device, &owner);
      lock.lock();
      block = take_at(device, pool, address, size, owner);
    }
    if (block) return device.ledger.hand_out_any(block, bytes);
  }
  std::ostringstream text;
  text << "Could not allocate CUDA storage at exact address " << reinterpret_cast<void*>(address)
       << ": it must be aligned to " << kAlignment << " bytes, and the " << bytes
       << " bytes from there must be cached and free in the pool in use";
  throw Error(TESSALLOC_INVALID_ARGUMENT, text.str());
}

bool deallocate(Device& device, Address address) {
  std::unique_lock lock(device.lock);
  Block* block = device.ledger.take_back(address);
  if (!block) return false;
  if (block->uses || block->exported || device.driver.captures.load(std::memory_order_relaxed)) {
    let_go_carefully(device, block, lock);
  } else {
    device.ledger.recycle(block);
  }
  if (device.headroom.owed()) restore_headroom_if_due(device, Headroom::kFree, lock);
  return true;
}

bool record_stream(Device& device, Address address, Driver& streams_driver,
                   tessalloc_stream stream) {
  const std::lock_guard lock(device.lock);
  Block* block = device.ledger.live.find(address);
  if (!block) return false;
  Stream& user = device.streams.get(streams_driver, stream);
  device.ledger.deferred.record_use(block, user);
  device.journal.record(Recorder::kRecordStream, block->number, user.index());
  return true;
}

}  // namespace tessalloc
