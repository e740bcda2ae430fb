#include "device/growth.h"

#include <algorithm>
#include <string>

#include "backing/segments.h"
#include "device/out_of_memory.h"
#include "device/release.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// Less than this is never worth a wait for the device.
constexpr size_t kHarmlessHoard = 128 * kMiB;

// Whether streams that may be gone, and so cannot be asked, hold more free memory than the job
// needs in all. Inside the lock.
bool is_hoarded(Device& device, const Request& request) {
  const size_t harmless = std::max(request.allowance, kHarmlessHoard);
  if (device.reserved_bytes.current() < device.ledger.active_bytes() + harmless) return false;
  size_t hoard = 0;
  for (const Heap& heap : device.heaps) {
    heap.for_each_free_block(0, [&](const Block* block) {
      const Mark mark = block->mark;
      if (mark.stream != &request.stream && !mark.stream->persistent() && !mark.awaitable()) {
        hoard += block->size;
      }
    });
  }
  return hoard > harmless;
}

// Inside the lock, like the next.
size_t peak_with(const Device& device, const Request& request) {
  return std::max(device.ledger.provided_peak(), device.ledger.common_bytes() + request.size);
}

bool is_scarce(const Device& device, const Request& request) {
  return peak_with(device, request) > std::min(request.limit, device.traits.total_bytes) / 2;
}

// Spares the backing its survey of every page, which packs a little tighter.
Block* take_from_other_streams(Device& device, const Request& request) {
  const std::lock_guard lock(device.lock);
  if (is_scarce(device, request)) return nullptr;
  return device.heaps[own_heap(request.pool)].take_finished(request.size, request.stream);
}

// Learns what is free by now, and sets how far the device may grow before it remaps.
void prepare(Device& device, Request& request) {
  std::unique_lock lock(device.lock);
  request.allowance = device.with_slack(peak_with(device, request));
  const bool scarce = is_scarce(device, request);
  device.streams.refresh(&request.stream, false);
  device.ledger.recycle_finished();
  // Blocks that stay with their streams keep last step's layout, which strands a percent or so.
  // Pooling them makes the other streams miss in turn, so it waits until memory is scarce.
  if (request.pool == kLargePool && scarce) device.heaps[kLargeHeap].adopt_finished(request.stream);
  if (!device.streams.any_unreachable(&request.stream) || !is_hoarded(device, request)) return;
  lock.unlock();
  wait_and_gather(device, &request.stream);
}

bool could_ever_fit(Device& device, const Request& request) {
  const size_t available = device.driver.available_bytes();
  const std::lock_guard lock(device.lock);
  const size_t reserved = device.reserved_bytes.current();
  const size_t most = std::max(reserved, std::min(request.limit, reserved + available));
  // A slab that does not fit still leaves hope for its one cell.
  const size_t least = request.pool == kSmallPool ? kAlignment : request.size;
  return device.ledger.allocated_bytes() + least <= most + device.spilled_bytes.current();
}

// Frees about as much as the request needs. False if there was nothing left to free.
bool adopt_deferred(Device& device, const Request& request) {
  const std::lock_guard lock(device.lock);
  Ledger& ledger = device.ledger;
  size_t freed = 0;
  while (freed < request.size) {
    Block* block = ledger.deferred.pop_for(request.stream, device.tallies.stream_waits);
    if (!block) break;
    freed += block->size;
    ledger.recycle(block);
  }
  return ledger.arenas.dissolve_empty_slabs() || freed > 0;
}

// Each stage costs the job more than the one before, and none drops the cache.
Block* escalate(Device& device, Request request) {
  // What no other stream is using, and new pages.
  if (Block* block = take_from_other_streams(device, request)) return block;
  prepare(device, request);
  if (Block* block = take_from_other_streams(device, request)) return block;
  request.keep_free = device.headroom.bytes();
  if (Block* block = device.backing->supply(request)) return block;

  // What other streams have freed, behind a wait on the device, and the headroom if that is too
  // little; then recorded blocks, likewise.
  request.urgent = true;
  request.keep_free = request.allowance = 0;
  {
    const std::lock_guard lock(device.lock);
    device.streams.refresh(&request.stream, true);
    device.ledger.recycle_finished();
  }
  do {
    if (Block* block = device.backing->supply(request)) return block;
  } while (adopt_deferred(device, request));

  // What only the host can wait for: streams that may be gone, fences that failed, graphs that
  // have been destroyed, and memory that has to be unmapped or freed first. cuDNN provokes OOMs on
  // purpose, so not if it cannot help.
  if (!could_ever_fit(device, request)) return nullptr;
  wait_and_gather(device, &request.stream);
  return device.backing->supply(request);
}

// With no page left for it or its slab, a small block still fits into a gap of either pool.
Block* take_any_gap(Device& device, Request request) {
  request.urgent = true;
  if (Block* block = device.backing->supply(request)) return block;
  request.pool = kLargePool;
  return device.backing->supply(request);
}

// See Note [Spill]. A refusal's cause is thrown.
Block* spill(Device& device, Request request) {
  if (device.spill_budget == 0 || !device.journal.may_spill()) return nullptr;
  request.pool = kLargePool;
  request.urgent = true;
  Block* block = nullptr;
  try {
    block = device.backing->spill(request, device.spill_budget);
  } catch (const Error& error) {
    if (error.status() == TESSALLOC_DRIVER_ERROR) throw;
    throw Error(TESSALLOC_OUT_OF_MEMORY, std::string("It could not spill: ") + error.what());
  }
  std::unique_lock lock(device.lock);
  ++device.tallies.spills;
  const std::string position = device.timeline.position();
  lock.unlock();
  if (!std::exchange(device.warned_of_spill, true)) {
    device.warn("the device is full in " + position + ", so requests spill to host memory, up to " +
                format_size(device.spill_budget) +
                ". Such steps run slowly. tessalloc.stats() counts them.");
  }
  return block;
}

Block* supply_common(Device& device, size_t size, Stream& stream) {
  Request request{pool_for(size), size, stream, device.limit};
  request.may_unmap = !device.in_capture(nullptr);
  Request whole_slab = request;
  if (size <= Arenas::kLargestCell) whole_slab.size = Arenas::slab_size(size);
  Block* block = escalate(device, whole_slab);
  if (!block && request.pool == kSmallPool) block = take_any_gap(device, request);

  {
    const std::lock_guard lock(device.lock);
    if (block)
      return block->size > size ? device.ledger.arenas.take_from_new_slab(block, size) : block;
    block = device.pools.take_on_oom(size, stream);
  }
  return block ? block : spill(device, request);
}

// See Note [Private pools].
Block* borrow(Device& device, PrivatePool& pool, size_t size, Stream& stream) {
  if (!pool.can_borrow()) return nullptr;
  std::unique_lock lock(device.lock);
  Request request{kLargePool, plain_segment_sizes(size).back(),
                  device.streams.detached(device.driver), device.limit};
  lock.unlock();
  request.may_unmap = false;
  Block* loan = device.backing->supply(request);
  if (!loan) {
    wait_and_gather(device, &stream);
    loan = device.backing->supply(request);
  }
  return loan ? pool.add_borrowed(loan, size, stream) : nullptr;
}

Block* supply_private(Device& device, PrivatePool& pool, size_t size, Stream& stream) {
  const auto take = [&] {
    const std::lock_guard lock(device.lock);
    device.streams.refresh(&stream, false);
    device.ledger.recycle_finished();
    return pool.take(size, stream);
  };
  const size_t headroom = device.headroom.bytes();
  if (Block* block = take()) return block;
  if (Block* block = pool.grow(size, stream, device.limit, headroom)) return block;
  if (!could_ever_fit(device, {pool_for(size), size, stream, device.limit})) return nullptr;

  if (device.in_capture(&stream)) {
    if (Block* block = borrow(device, pool, size, stream)) return block;
  } else {
    make_room(device, plain_segment_sizes(size).back() + headroom, &stream);
  }
  if (Block* block = take()) return block;
  return pool.grow(size, stream, device.limit, 0);
}

// Runs `supply` inside the growth mutex, and hands its block out or says why there is none.
template <class Supply>
Address serve(Device& device, size_t bytes, Supply&& supply) {
  device.journal.collect();
  std::string cause;
  {
    const Growing growing(device);
    const size_t before = device.reserved();
    Block* block = nullptr;
    try {
      block = supply(round_up(bytes, kAlignment));
    } catch (const Error& error) {
      if (error.status() != TESSALLOC_OUT_OF_MEMORY) {
        device.backing->abandon_request();
        throw;
      }
      cause = error.what();
    }
    if (block) {
      if (device.reserved() > before) note_growth(device);
      const std::lock_guard lock(device.lock);
      return device.ledger.hand_out_any(block, bytes);
    }
    device.backing->abandon_request();
  }
  throw_out_of_memory(device, bytes, cause);
}

}  // namespace

Address allocate_uncached(Device& device, size_t bytes, Stream& stream) {
  const bool capturing = device.driver.stream_capturing(stream.handle());
  return serve(device, bytes, [&](size_t size) {
    if (!capturing) return supply_common(device, size, stream);
    return supply_private(device, device.pools.stray(), size, stream);
  });
}

Address allocate_uncached_in_pool(Device& device, tessalloc_pool pool, size_t bytes,
                                  Stream& stream) {
  return serve(device, bytes, [&](size_t size) {
    std::unique_lock lock(device.lock);
    PrivatePool& found = device.pools.in_use(pool);
    lock.unlock();
    return supply_private(device, found, size, stream);
  });
}

}  // namespace tessalloc
