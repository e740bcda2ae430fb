#include "pools/private_pool.h"

#include "backing/segments.h"
#include "support/error.h"

namespace tessalloc {

PrivatePool::PrivatePool(DeviceState& state, tessalloc_pool id, const tessalloc_source* source,
                         size_t addresses)
    : state_(state),
      source_(source ? std::optional(*source) : std::nullopt),
      can_map_(addresses > 0 && !source),
      heaps_{Heap(kPrivateSmallHeap, state.journal, id),
             Heap(kPrivateLargeHeap, state.journal, id)},
      mapped_(state, reserved_, addresses) {}

PrivatePool::~PrivatePool() {
  for (const Heap& heap : heaps_) {
    for (const Segment& segment : heap.segments()) {
      if (segment.kind == Segment::kPlain) succeeds([&] { free_plain(segment.base); });
    }
  }
  if (source_ && source_->close) source_->close(source_->context);
}

void PrivatePool::set(tessalloc_pool_option option, bool on) {
  const auto bit = static_cast<unsigned>(option);
  options_ = on ? options_ | bit : options_ & ~bit;
}

bool PrivatePool::is_plain() const {
  return !can_map_ || state_.stationary || has(TESSALLOC_POOL_PLAIN) ||
         has(TESSALLOC_POOL_NO_SPLIT);
}

Block* PrivatePool::take(size_t size, Stream& stream) {
  Heap& heap = heaps_[pool_for(size)];
  return has(TESSALLOC_POOL_NO_SPLIT) ? heap.take_whole(size, stream) : heap.take(size, stream);
}

Block* PrivatePool::grow(size_t size, Stream& stream, size_t limit, size_t keep_free) {
  // A source's memory need not be the device's.
  const size_t room =
      source_ ? saturating_sub(limit, state_.reserved()) : state_.room(limit, keep_free);
  if (!is_plain()) return mapped_.grow(heaps_[pool_for(size)], size, stream, room);
  std::vector<size_t> sizes = plain_segment_sizes(size);
  if (has(TESSALLOC_POOL_NO_SPLIT)) sizes = {sizes.back()};
  for (const size_t segment_size : sizes) {
    if (segment_size > room) continue;
    if (Block* block = add_plain_segment(segment_size, size, stream)) return block;
  }
  return nullptr;
}

Block* PrivatePool::add_plain_segment(size_t segment_size, size_t size, Stream& stream) {
  state_.tally(&Tallies::driver_calls);
  const Address base =
      source_ ? reinterpret_cast<Address>(source_->allocate(source_->context, segment_size))
              : state_.driver.allocate_plain(segment_size).value_or(0);
  if (!base) return nullptr;
  state_.add_reserved(pool_for(size), segment_size, &reserved_);
  return add_backed_segment(state_, heaps_[pool_for(size)],
                            {base, segment_size, Segment::kPlain, &stream},
                            has(TESSALLOC_POOL_NO_SPLIT) ? segment_size : size, stream);
}

void PrivatePool::free_plain(Address base) {
  if (source_) {
    source_->free(source_->context, reinterpret_cast<void*>(base));
  } else {
    state_.driver.free_plain(base);
  }
}

Block* PrivatePool::add_borrowed(Block* loan, size_t size, Stream& stream) {
  const Segment segment{loan->address, loan->size, Segment::kBorrowed, &stream, loan};
  {
    const std::lock_guard lock(state_.lock);
    loan->state = Block::kClosed;
    reserved_.add(pool_for(size), loan->size);
  }
  return add_backed_segment(state_, heaps_[pool_for(size)], segment, size, stream);
}

void PrivatePool::release_idle() {
  for (const Heap& heap : heaps_) {
    std::unique_lock lock(state_.lock);
    // Each is a whole segment, so no free that happens meanwhile can merge with it.
    for (const Span& whole : idle_backed_segments(heap)) release_backed_segment(lock, whole);
  }
  if (!state_.stationary) mapped_.release_idle();
}

void PrivatePool::release_backed_segment(std::unique_lock<SpinLock>& lock, const Span& whole) {
  const Segment segment = whole.segment();
  const Pool pool = pool_of(segment.heap);
  remove_backed_segment(lock, whole, [&] {
    if (segment.loan) return;
    state_.tally_blocking_call(nullptr);
    free_plain(segment.base);
    state_.remove_reserved(pool, segment.size, &reserved_);
    state_.tally(&Tallies::unmapped_bytes, segment.size);
  });
  if (!segment.loan) return;
  reserved_.remove(pool, segment.size);
  segment.loan->segment->owner->give(segment.loan);
}

}  // namespace tessalloc
