#include "device_allocator.h"

#include <algorithm>
#include <sstream>

#include "backing/paged_backing.h"
#include "backing/plain_backing.h"
#include "support/error.h"

namespace tessalloc {

DeviceAllocator::DeviceAllocator(int device, Driver& driver, const Settings& settings)
    : state_(device, driver), slack_(settings.slack) {
  if (has_virtual_memory() && !settings.plain_segments) {
    backing_ = std::make_unique<PagedBacking>(state_, settings);
  } else {
    backing_ = std::make_unique<PlainBacking>(state_);
  }
}

Address DeviceAllocator::allocate(size_t bytes, tessalloc_stream stream) {
  if (bytes > kLargestSize) throw_out_of_memory(bytes, "");
  std::unique_lock lock(state_.lock);
  Stream& owner = state_.streams.get(state_.driver, stream);
  if (!deferred_.empty()) recycle_finished();
  live_.reserve_one();
  if (Block* block = take_cached(round_up(bytes, kAlignment), owner)) return hand_out(block, bytes);
  lock.unlock();
  return allocate_uncached(bytes, owner);
}

bool DeviceAllocator::free(Address address) {
  const std::lock_guard lock(state_.lock);
  Block* block = live_.extract(address);
  if (!block) return false;
  const Pool pool = pool_for(block->size);
  allocated_blocks_.remove(pool, 1);
  allocated_bytes_.remove(pool, block->size);
  block->mark = block->mark.stream->mark();
  if (block->uses) {
    deferred_.defer(block);
  } else {
    recycle(block);
  }
  return true;
}

bool DeviceAllocator::record_stream(Address address, Driver& streams_driver,
                                    tessalloc_stream stream) {
  const std::lock_guard lock(state_.lock);
  Block* block = live_.find(address);
  if (block) deferred_.record_use(block, state_.streams.get(streams_driver, stream));
  return block != nullptr;
}

size_t DeviceAllocator::block_size(Address address) {
  const std::lock_guard lock(state_.lock);
  const Block* block = live_.find(address);
  return block ? block->size : 0;
}

inline Block* DeviceAllocator::take_cached(size_t size, Stream& stream) {
  if (size <= Arenas::kLargestCell) return arenas_.take(size, stream);
  if (size <= kLargestSmallBlock) return state_.heaps[kSmallHeap].take(size, stream);
  if (idle_loan_size_) {
    if (Block* block = renew_or_repay_loans(size, stream)) return block;
  }
  return state_.heaps[kLargeHeap].take(size, stream);
}

// A loop around one temporary keeps its loan; any other large request ends it. See Note [Loans].
Block* DeviceAllocator::renew_or_repay_loans(size_t size, Stream& stream) {
  if (size == idle_loan_size_) {
    if (Block* block = state_.heaps[kLoanHeap].take(size, stream)) return block;
  }
  // Out of lock order, and a cached request must not wait for the driver: so only if it is free.
  const std::unique_lock growth(growth_, std::try_to_lock);
  if (growth) {
    backing_->repay_loans();
    idle_loan_size_ = 0;
  }
  return nullptr;
}

inline Address DeviceAllocator::hand_out(Block* block, size_t bytes) {
  block->requested = bytes;
  live_.insert(block->address, block);
  const size_t size = block->size;
  const Pool pool = pool_for(size);
  allocated_blocks_.add(pool, 1);
  allocated_bytes_.add(pool, size);
  active_blocks_.add(pool, 1);
  active_bytes_.add(pool, size);
  requested_bytes_.add(pool, bytes);
  peak_since_flush_ = std::max(peak_since_flush_, active_bytes_.current());
  return block->address;
}

inline void DeviceAllocator::recycle(Block* block) {
  const Pool pool = pool_for(block->size);
  active_blocks_.remove(pool, 1);
  active_bytes_.remove(pool, block->size);
  requested_bytes_.remove(pool, block->requested);
  if (block->slab) {
    arenas_.give(block);
  } else {
    const HeapId heap = block->segment->heap;
    if (heap == kLoanHeap) idle_loan_size_ = block->size;
    state_.heaps[heap].give(block);
  }
}

void DeviceAllocator::recycle_finished() {
  while (Block* block = deferred_.pop_finished()) recycle(block);
}

Address DeviceAllocator::allocate_uncached(size_t bytes, Stream& stream) {
  if (state_.driver.stream_capturing(stream.handle())) {
    throw Error(TESSALLOC_UNSUPPORTED, "cannot allocate on a stream that is capturing a graph");
  }
  const size_t size = round_up(bytes, kAlignment);
  const size_t wanted = size <= Arenas::kLargestCell ? Arenas::slab_size(size) : size;
  Block* block = nullptr;
  std::string cause;
  {
    const std::lock_guard growth(growth_);
    try {
      block = escalate({pool_for(size), wanted, stream, limit_});
      if (!block && pool_for(size) == kSmallPool) block = take_any_gap(size, stream);
    } catch (const Error& error) {
      if (error.status() != TESSALLOC_OUT_OF_MEMORY) {
        backing_->abandon_request();
        throw;
      }
      cause = error.what();
    }
    if (!block) backing_->abandon_request();
  }
  if (!block) throw_out_of_memory(bytes, cause);
  const std::lock_guard lock(state_.lock);
  live_.reserve_one();
  return hand_out(block->size > size ? arenas_.take_from_new_slab(block, size) : block, bytes);
}

// Each stage costs the job more than the one before, and none drops the cache.
Block* DeviceAllocator::escalate(Request request) {
  {
    const std::lock_guard lock(state_.lock);
    const size_t peak = std::max(peak_since_flush_, active_bytes_.current() + request.size);
    request.allowance = peak + static_cast<size_t>(static_cast<double>(peak) * slack_);
    state_.streams.refresh(&request.stream, false);
    recycle_finished();
    // Blocks that stay with their streams keep last step's layout, which strands a percent or so.
    // Pooling them makes the other streams miss in turn, so it waits until memory is scarce.
    if (request.pool == kLargePool &&
        peak > std::min(request.limit, state_.traits.total_bytes) / 2) {
      state_.heaps[kLargeHeap].adopt_finished(request.stream);
    }
  }
  // What no other stream is using, and new pages.
  if (Block* block = backing_->supply(request)) return block;

  // What other streams have freed, behind a wait on the device; then recorded blocks, likewise.
  request.urgent = true;
  {
    const std::lock_guard lock(state_.lock);
    state_.streams.refresh(&request.stream, true);
    recycle_finished();
  }
  do {
    if (Block* block = backing_->supply(request)) return block;
  } while (adopt_deferred(request));

  // What only the host can wait for: streams that may be gone, fences that failed, and memory that
  // has to be unmapped or freed first. cuDNN provokes OOMs on purpose, so not if it cannot help.
  if (!could_ever_fit(request)) return nullptr;
  state_.finish_all_marks(&request.stream);
  {
    const std::lock_guard lock(state_.lock);
    recycle_finished();
    arenas_.dissolve_empty_slabs();
  }
  return backing_->supply(request);
}

// With no page left for it or its slab, a small block still fits into a gap of either pool.
Block* DeviceAllocator::take_any_gap(size_t size, Stream& stream) {
  Request request{kSmallPool, size, stream, limit_};
  request.urgent = true;
  if (Block* block = backing_->supply(request)) return block;
  request.pool = kLargePool;
  return backing_->supply(request);
}

bool DeviceAllocator::could_ever_fit(const Request& request) {
  const size_t available = state_.driver.available_bytes();
  const std::lock_guard lock(state_.lock);
  const size_t reserved = state_.reserved_bytes.current();
  const size_t most = std::max(reserved, std::min(request.limit, reserved + available));
  // A slab that does not fit still leaves hope for its one cell.
  const size_t least = request.pool == kSmallPool ? kAlignment : request.size;
  return allocated_bytes_.current() + least <= most;
}

// Frees about as much as the request needs. False if there was nothing left to free.
bool DeviceAllocator::adopt_deferred(const Request& request) {
  const std::lock_guard lock(state_.lock);
  size_t freed = 0;
  while (freed < request.size) {
    Block* block = deferred_.pop_for(request.stream, state_.tallies.stream_waits);
    if (!block) break;
    freed += block->size;
    recycle(block);
  }
  return arenas_.dissolve_empty_slabs() || freed > 0;
}

void DeviceAllocator::throw_out_of_memory(size_t bytes, const std::string& cause) {
  state_.tally(&Tallies::ooms);
  const tessalloc_stats now = stats();
  const auto level = [](const tessalloc_gauge* gauge) {
    return static_cast<size_t>(gauge[TESSALLOC_ALL].current);
  };
  const size_t total = state_.traits.total_bytes;
  const size_t available = state_.driver.available_bytes();
  const size_t reserved = level(now.reserved_bytes);
  // Tools match on PyTorch's wording of the first sentences.
  std::ostringstream text;
  text << "CUDA out of memory. Tried to allocate " << format_size(bytes) << ". GPU "
       << state_.device << " has a total capacity of " << format_size(total) << " of which "
       << format_size(available) << " is free. ";
  if (const size_t limit = limit_; limit < total) text << format_size(limit) << " allowed; ";
  text << "Tessalloc holds " << format_size(reserved) << ", of which "
       << format_size(level(now.allocated_bytes)) << " is allocated. "
       << format_size(saturating_sub(total, available + reserved))
       << " is held by the CUDA context, other libraries or other processes.";
  if (!cause.empty()) text << ' ' << cause << '.';
  throw Error(TESSALLOC_OUT_OF_MEMORY, text.str());
}

void DeviceAllocator::empty_cache() {
  const std::lock_guard growth(growth_);
  state_.finish_all_marks(nullptr);
  {
    const std::lock_guard lock(state_.lock);
    recycle_finished();
    arenas_.dissolve_empty_slabs();
    peak_since_flush_ = active_bytes_.current();
    ++state_.tallies.cache_flushes;
  }
  backing_->release_idle();
}

void DeviceAllocator::set_limit(size_t bytes) { limit_ = bytes; }

size_t DeviceAllocator::largest_available() {
  const std::lock_guard growth(growth_);
  return backing_->largest_available(limit_);
}

void DeviceAllocator::allow_peer(int peer) {
  const std::lock_guard growth(growth_);
  backing_->allow_peer(peer);
}

tessalloc_stats DeviceAllocator::stats() {
  const std::lock_guard lock(state_.lock);
  tessalloc_stats out{};
  allocated_blocks_.read(out.allocated_blocks);
  allocated_bytes_.read(out.allocated_bytes);
  active_blocks_.read(out.active_blocks);
  active_bytes_.read(out.active_bytes);
  requested_bytes_.read(out.requested_bytes);
  state_.reserved_handles.read(out.reserved_handles);
  state_.reserved_bytes.read(out.reserved_bytes);
  const Tallies& tallies = state_.tallies;
  out.driver_calls = static_cast<int64_t>(tallies.driver_calls);
  out.remapped_bytes = static_cast<int64_t>(tallies.remapped_bytes);
  out.unmapped_bytes = static_cast<int64_t>(tallies.unmapped_bytes);
  out.stream_waits = static_cast<int64_t>(tallies.stream_waits);
  out.host_waits = static_cast<int64_t>(tallies.host_waits);
  out.device_syncs = static_cast<int64_t>(tallies.device_syncs);
  out.cache_flushes = static_cast<int64_t>(tallies.cache_flushes);
  out.ooms = static_cast<int64_t>(tallies.ooms);
  return out;
}

template <class Action>
void DeviceAllocator::for_each_gauge(Action&& action) {
  for (Gauge* gauge : {&allocated_blocks_, &allocated_bytes_, &active_blocks_, &active_bytes_,
                       &requested_bytes_, &state_.reserved_handles, &state_.reserved_bytes}) {
    action(*gauge);
  }
}

void DeviceAllocator::reset_peaks() {
  const std::lock_guard lock(state_.lock);
  for_each_gauge([](Gauge& gauge) { gauge.reset_peak(); });
}

void DeviceAllocator::reset_totals() {
  const std::lock_guard lock(state_.lock);
  for_each_gauge([](Gauge& gauge) { gauge.reset_totals(); });
  state_.tallies = {};
}

}  // namespace tessalloc
