#include "device/growth.h"

#include <algorithm>
#include <string>

#include "backing/segments.h"
#include "device/out_of_memory.h"
#include "device/postponed_release.h"
#include "device/release.h"
#include "device/waits.h"
#include "support/error.h"

namespace tessalloc {
namespace {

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
  const std::lock_guard lock(device.lock);
  request.allowance = device.with_slack(peak_with(device, request));
  const bool scarce = is_scarce(device, request);
  device.streams.refresh(nullptr, false);
  device.ledger.recycle_finished();
  // Blocks that stay with their streams keep last step's layout, which strands a percent or so.
  // Pooling them makes the other streams miss in turn, so it waits until memory is scarce.
  if (request.pool == kLargePool && scarce) device.heaps[kLargeHeap].adopt_finished(request.stream);
}

void thin_out_streams(Device& device) {
  const std::lock_guard lock(device.lock);
  for (Heap& heap : device.heaps) {
    if (!heap.is_crowded()) continue;
    device.ledger.arenas.dissolve_empty_slabs();
    heap.disown_free_blocks(device.streams.nobody());
  }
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

// Makes the attempt, and again after each wait that may free something. See Note [Waits].
template <class Attempt>
Block* wait_until_served(Device& device, const Request& request, Attempt&& attempt) {
  gather(device, &request.stream, true);
  if (Block* block = attempt()) return block;
  // cuDNN probes with oversized requests, so do not wait when that could not make this one fit.
  if (!could_ever_fit(device, request)) return nullptr;
  // Other threads keep adding fences, so after some it is better to wait for all.
  constexpr int kMostFences = 128;
  for (int fences = 0; fences < kMostFences && wait_for_oldest_fence(device); ++fences) {
    gather(device, &request.stream, true);
    if (Block* block = attempt()) return block;
  }
  // What has no fence: with an old driver, all that other streams have freed.
  wait_and_gather(device, &request.stream);
  return attempt();
}

// What is finished with, and new pages short of the headroom.
Block* supply_at_ease(Device& device, Request request) {
  thin_out_streams(device);
  if (Block* block = take_from_other_streams(device, request)) return block;
  prepare(device, request);
  if (Block* block = take_from_other_streams(device, request)) return block;
  request.keep_free = device.headroom.bytes();
  return device.backing->supply(request);
}

// With no page left for it or its slab, a small block still fits into a gap of either pool.
Block* take_any_gap(Device& device, Request request) {
  if (Block* block = device.backing->supply(request)) return block;
  request.pool = kLargePool;
  return device.backing->supply(request);
}

// See Note [Spill]. A refusal's cause is thrown.
Block* spill(Device& device, Request request) {
  if (device.spill_budget == 0 || !device.journal.may_spill()) return nullptr;
  request.pool = kLargePool;
  if (device.spilled() == 0) {
    // One that is under way does not count as before, since it may yet use the block.
    device.captures_before_spill = device.driver.captures_ever_seen();
    device.captures_before_spill -= device.driver.is_any_capture_seen() ? 1 : 0;
  }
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

// Each stage costs the job more than the one before, and none drops the cache.
Block* supply_common(Device& device, size_t size, Stream& stream) {
  Request request{pool_for(size), size, stream, device.limit};
  request.may_unmap = !device.in_capture(nullptr);
  Request whole_slab = request;
  if (size <= Arenas::kLargestCell) whole_slab.size = Arenas::slab_size(size);
  const auto cut_to_size = [&](Block* block) {
    if (block->size == size) return block;
    const std::lock_guard lock(device.lock);
    return device.ledger.arenas.take_from_new_slab(block, size);
  };
  if (Block* block = supply_at_ease(device, whole_slab)) return cut_to_size(block);

  request.urgent = whole_slab.urgent = true;
  const auto attempt = [&] {
    Block* block = device.backing->supply(whole_slab);
    if (!block && request.pool == kSmallPool) block = take_any_gap(device, request);
    if (block) return cut_to_size(block);
    const std::lock_guard lock(device.lock);
    block = size <= Arenas::kLargestCell ? device.ledger.arenas.take(size, stream) : nullptr;
    return block ? block : device.pools.take_on_oom(size, stream);
  };
  Block* served = wait_until_served(device, request, [&] {
    Block* block = attempt();
    if (block || !device.pools.any_abandoned_memory() || device.in_capture(nullptr)) return block;
    device.pools.release_abandoned();
    return attempt();
  });
  return served ? served : spill(device, request);
}

// See Note [Private pools].
Block* borrow(Device& device, PrivatePool& pool, size_t size, Stream& stream) {
  if (!pool.can_borrow()) return nullptr;
  std::unique_lock lock(device.lock);
  Request request{kLargePool, plain_segment_sizes(size).back(), device.streams.detached(),
                  device.limit};
  lock.unlock();
  request.may_unmap = false;
  Block* loan = device.backing->supply(request);
  return loan ? pool.add_borrowed(loan, size, stream) : nullptr;
}

Block* supply_private(Device& device, PrivatePool& pool, size_t size, Stream& stream) {
  const auto take = [&] {
    const std::lock_guard lock(device.lock);
    device.ledger.recycle_finished();
    return pool.take(size, stream);
  };
  const size_t headroom = device.headroom.bytes();
  if (Block* block = take()) return block;
  if (Block* block = pool.grow(size, stream, device.limit, headroom)) return block;
  const Request request{pool_for(size), size, stream, device.limit};
  if (!could_ever_fit(device, request)) return nullptr;

  return wait_until_served(device, request, [&] {
    if (Block* block = take()) return block;
    if (!device.in_capture(&stream)) {
      make_room(device, plain_segment_sizes(size).back() + headroom, &stream);
    } else if (Block* block = borrow(device, pool, size, stream)) {
      return block;
    }
    return pool.grow(size, stream, device.limit, 0);
  });
}

template <class Supply>
Block* supply_past_a_shortage(Device& device, size_t size, Supply&& supply) {
  try {
    return supply(size);
  } catch (const DriverShortage&) {
    if (!device.drain()) throw;
  }
  return supply(size);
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
      block = supply_past_a_shortage(device, round_up(bytes, kAlignment), supply);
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
