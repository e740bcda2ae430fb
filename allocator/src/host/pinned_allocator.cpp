#include "host/pinned_allocator.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "support/error.h"
#include "support/host_memory.h"

namespace tessalloc {
namespace {

constexpr size_t kSmallestLarge = kMiB;
constexpr size_t kSmallSegment = 2 * kMiB;
constexpr size_t kSmallUnit = 512;
constexpr size_t kLargeUnit = 4 * kKiB;

Pool pool_of(size_t size) { return size < kSmallestLarge ? kSmallPool : kLargePool; }

size_t next_power_of_two(size_t size) {
  size_t power = 1;
  while (power < size) power *= 2;
  return power;
}

// Runs a slow call of the driver without the lock that `free` needs.
template <class Call>
void unlocked(std::unique_lock<std::mutex>& lock, tessalloc_call_times& times, Call&& call) {
  const auto start = std::chrono::steady_clock::now();
  lock.unlock();
  try {
    call();
  } catch (...) {
    lock.lock();
    throw;
  }
  const int64_t spent = (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
  lock.lock();
  times.shortest = times.shortest == 0 ? spent : std::min(times.shortest, spent);
  times.longest = std::max(times.longest, spent);
  times.total += spent;
  ++times.count;
}

}  // namespace

PinnedAllocator::~PinnedAllocator() {
  for (const auto& [stream, waits] : waits_) {
    for (const Wait& wait : waits) spare_events_[stream.first].push_back(wait.event);
  }
  for (const auto& spare : spare_events_) {
    for (EventHandle event : spare.second) succeeds([&] { spare.first->destroy_event(event); });
  }
  for (const auto& segment : heap_.segments())
    succeeds([&] { driver_->free_pinned(segment.base); });
}

Address PinnedAllocator::allocate(size_t bytes, const std::function<Driver&()>& driver) {
  if (bytes > kLargestSize) {
    throw Error(TESSALLOC_OUT_OF_MEMORY, "cannot pin " + format_size(bytes) + " of host memory");
  }
  const size_t size = round_up(bytes, pool_of(bytes) == kSmallPool ? kSmallUnit : kLargeUnit);
  Lock lock(mutex_);
  if (const auto block = take(size)) return *block;
  lock.unlock();
  const std::lock_guard resizing(resizing_);
  if (!driver_) driver_ = &driver();
  lock.lock();
  for (;; grow(lock, size)) {
    if (const auto block = take(size)) return *block;
  }
}

std::optional<Address> PinnedAllocator::take(size_t size) {
  collect_finished();
  const Pool pool = pool_of(size);
  const auto block = heap_.take(pool, size, ++births_);
  if (!block) return std::nullopt;
  blocks_.emplace(*block, Block{size, demand_[pool].note_allocation(size)});
  active_blocks_.add(pool, 1);
  active_bytes_.add(pool, size);
  return block;
}

bool PinnedAllocator::record_stream(Address inside, Driver& driver, StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(inside);
  if (after == blocks_.begin()) return false;
  auto& [begin, block] = *std::prev(after);
  if (!block.is_live || inside >= begin + block.size) return false;
  const Stream user{&driver, stream};
  if (std::count(block.streams.begin(), block.streams.end(), user) == 0) {
    block.streams.push_back(user);
  }
  return true;
}

bool PinnedAllocator::free(Address block) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(block);
  if (found == blocks_.end() || !found->second.is_live) return false;
  found->second.is_live = false;
  found->second.awaited = found->second.streams.size() + 1;
  for (const Stream& stream : found->second.streams) wait_for(stream, block);
  count_down(block);
  return true;
}

void PinnedAllocator::wait_for(Stream stream, Address block) {
  Driver& driver = *stream.first;
  const bool recorded = succeeds([&] {
    // A graph reads the block at every replay, so this wait never ends.
    if (driver.stream_capturing(stream.second)) return;
    std::vector<EventHandle>& spare = spare_events_[&driver];
    if (spare.empty()) spare.push_back(driver.create_event());
    driver.record_event(spare.back(), stream.second);
    waits_[stream].push_back({spare.back(), block});
    spare.pop_back();
  });
  if (!recorded) unrecorded_.emplace_back(&driver, block);
}

void PinnedAllocator::collect_finished() {
  for (auto entry = waits_.begin(); entry != waits_.end();) {
    Driver* driver = entry->first.first;
    std::deque<Wait>& waits = entry->second;
    succeeds([&] {
      for (; !waits.empty() && driver->event_finished(waits.front().event); waits.pop_front()) {
        spare_events_[driver].push_back(waits.front().event);
        count_down(waits.front().block);
      }
    });
    entry = waits.empty() ? waits_.erase(entry) : std::next(entry);
  }
}

bool PinnedAllocator::may_block(Lock& lock, IfBusy if_busy) {
  if (capturing_()) return false;
  if (if_busy == IfBusy::kWait) return true;
  bool idle = false;
  tessalloc_call_times ignored = {};
  unlocked(lock, ignored, [&] { idle = idle_(); });
  return idle;
}

void PinnedAllocator::collect_unrecorded(Lock& lock, IfBusy if_busy) {
  while (!unrecorded_.empty() && may_block(lock, if_busy)) {
    const auto oldest = unrecorded_.front();
    tessalloc_call_times ignored = {};
    if (!succeeds([&] { unlocked(lock, ignored, [&] { oldest.first->synchronize(); }); })) return;
    unrecorded_.erase(unrecorded_.begin());
    count_down(oldest.second);
  }
}

void PinnedAllocator::count_down(Address block) {
  if (--blocks_.at(block).awaited > 0) return;
  const Block gone = std::move(blocks_.extract(block).mapped());
  const Pool pool = pool_of(gone.size);
  heap_.give_back(block);
  demand_[pool].note_release(gone.size, gone.born);
  active_blocks_.remove(pool, 1);
  active_bytes_.remove(pool, gone.size);
}

bool PinnedAllocator::pin(Lock& lock, Pool pool, size_t size) {
  std::optional<Address> base;
  unlocked(lock, pinning_, [&] { base = driver_->allocate_pinned(size); });
  if (!base) return false;
  heap_.add({*base, size, pool});
  held_[pool] += size;
  held_bytes_.add(pool, size);
  segments_.add(pool, 1);
  return true;
}

bool PinnedAllocator::unpin_idle(Lock& lock, Pool pool, IfBusy if_busy, size_t down_to) {
  while (held_[pool] > down_to) {
    const auto idle = heap_.remove_idle(pool);
    if (!idle) break;
    const auto unpin = [&] {
      unlocked(lock, unpinning_, [&] { driver_->free_pinned(idle->base); });
    };
    if (!may_block(lock, if_busy) || !succeeds(unpin)) {
      heap_.add(*idle);
      return false;
    }
    held_[pool] -= idle->size;
    held_bytes_.remove(pool, idle->size);
    segments_.remove(pool, 1);
  }
  return true;
}

// Segments that are idle at a miss are too small. They make way for one that holds what they did,
// so that the pool converges on a few large ones.
void PinnedAllocator::grow(Lock& lock, size_t size) {
  const Pool pool = pool_of(size);
  size_t generous = kSmallSegment;
  if (pool == kLargePool) {
    grew_in_epoch_ = true;
    const bool made_way = unpin_idle(lock, pool, IfBusy::kPostpone);
    generous = saturating_sub(demand_[pool].wanted(size), held_[pool]);
    // While they stay, sizes that keep growing must not add a segment each.
    if (!made_way) generous = std::max(generous, next_power_of_two(size));
  }
  generous = round_down(generous, kLargeUnit);
  if (generous > size && generous <= host_memory_to_spare() && pin(lock, pool, generous)) return;
  if (pin(lock, pool, size)) return;
  collect_unrecorded(lock, IfBusy::kWait);
  for (const Pool each : {kSmallPool, kLargePool}) unpin_idle(lock, each, IfBusy::kWait);
  if (pin(lock, pool, size)) return;
  throw Error(TESSALLOC_OUT_OF_MEMORY,
              "out of pinned host memory: the driver refused " + format_size(size) + ", with " +
                  format_size(held_bytes_.current()) + " pinned and " +
                  format_size(active_bytes_.current()) +
                  " of that in use. Keep fewer pinned tensors, or lower prefetch_factor");
}

void PinnedAllocator::empty_cache() {
  const std::lock_guard resizing(resizing_);
  Lock lock(mutex_);
  collect_finished();
  collect_unrecorded(lock, IfBusy::kWait);
  for (const Pool pool : {kSmallPool, kLargePool}) {
    unpin_idle(lock, pool, IfBusy::kWait);
    demand_[pool].forget();
  }
  grew_in_epoch_ = false;
}

void PinnedAllocator::end_step() {
  if (!trim_is_postponed_) return;
  const std::unique_lock resizing(resizing_, std::try_to_lock);
  Lock lock(mutex_);
  if (resizing) trim(lock);
}

void PinnedAllocator::end_epoch() {
  const std::lock_guard resizing(resizing_);
  Lock lock(mutex_);
  trim(lock);
  for (PinnedDemand& demand : demand_) demand.end_epoch();
}

void PinnedAllocator::trim(Lock& lock) {
  collect_finished();
  collect_unrecorded(lock, IfBusy::kPostpone);
  const size_t small = round_up(2 * demand_[kSmallPool].peak(), kSmallSegment);
  bool done = unpin_idle(lock, kSmallPool, IfBusy::kPostpone, small);
  succeeds([&] { done = !capturing_() && resize_large_pool(lock) && done; });
  trim_is_postponed_ = !done;
}

// Little is live between epochs, so this is when the pool can become one segment. False if that has
// to be put off.
bool PinnedAllocator::resize_large_pool(Lock& lock) {
  const PinnedDemand& demand = demand_[kLargePool];
  const size_t wanted = demand.wanted();
  const size_t& held = held_[kLargePool];
  // The margins keep an epoch that differs a little from the last from changing anything.
  const bool has_too_much = held > wanted + wanted / 7;
  const bool has_too_little = held + demand.headroom() / 3 < wanted;
  const bool grew = std::exchange(grew_in_epoch_, false);
  if (!has_too_much && !(demand.headroom() && (grew || has_too_little))) return true;
  if (!unpin_idle(lock, kLargePool, IfBusy::kPostpone)) {
    grew_in_epoch_ = grew;
    return false;
  }
  const size_t draining = heap_.avoid_segments_over(wanted + wanted / 7);
  const size_t missing = round_down(saturating_sub(wanted, held - draining), kLargeUnit);
  if (demand.headroom() && missing >= kSmallestLarge && missing <= host_memory_to_spare()) {
    pin(lock, kLargePool, missing);
  }
  return true;
}

tessalloc_pinned_stats PinnedAllocator::stats() {
  const std::lock_guard lock(mutex_);
  collect_finished();
  tessalloc_pinned_stats out = {};
  active_blocks_.read(out.active_blocks);
  active_bytes_.read(out.active_bytes);
  segments_.read(out.segments);
  held_bytes_.read(out.held_bytes);
  out.pinning = pinning_;
  out.unpinning = unpinning_;
  return out;
}

void PinnedAllocator::reset_peaks() {
  const std::lock_guard lock(mutex_);
  for (Gauge* gauge : {&active_blocks_, &active_bytes_, &segments_, &held_bytes_}) {
    gauge->reset_peak();
  }
  for (tessalloc_call_times* times : {&pinning_, &unpinning_}) times->shortest = times->longest = 0;
}

void PinnedAllocator::reset_totals() {
  const std::lock_guard lock(mutex_);
  for (Gauge* gauge : {&active_blocks_, &active_bytes_, &segments_, &held_bytes_}) {
    gauge->reset_totals();
  }
  for (tessalloc_call_times* times : {&pinning_, &unpinning_}) times->count = times->total = 0;
}

}  // namespace tessalloc
