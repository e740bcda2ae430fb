#include "pools/private_pool.h"

#include <algorithm>

namespace tessalloc {
namespace {

// It is less than `ever_seen` while a capture is under way, which may yet use what is made now.
uint64_t ended_captures(const Captures& captures) {
  const uint64_t begun = captures.ever_seen();
  return captures.is_any_seen() ? begun - 1 : begun;
}

}  // namespace

PrivatePool::PrivatePool(const PoolSupplies& supplies, tessalloc_pool id,
                         const tessalloc_source* source, size_t addresses)
    : lock_(supplies.lock),
      holdings_(supplies.holdings),
      mapper_(supplies.mapper),
      source_(source ? std::optional(*source) : std::nullopt),
      can_map_(supplies.granularity > 0 && !source),
      heaps_{Heap(kPrivateSmallHeap, supplies.journal, id),
             Heap(kPrivateLargeHeap, supplies.journal, id)},
      plain_(supplies.plain.for_pool(reserved_, source)),
      ranges_(lock_, mapper_, reserved_, supplies.granularity, addresses) {}

PrivatePool::~PrivatePool() {
  for (const Heap& heap : heaps_) plain_.free_all(heap);
  if (source_ && source_->close) source_->close(source_->context);
}

void PrivatePool::set(tessalloc_pool_option option, bool on) {
  const auto bit = static_cast<unsigned>(option);
  options_ = on ? options_ | bit : options_ & ~bit;
}

bool PrivatePool::is_plain() const {
  return !can_map_ || mapper_.is_frozen() || has(TESSALLOC_POOL_PLAIN) ||
         has(TESSALLOC_POOL_NO_SPLIT);
}

bool PrivatePool::is_empty() const {
  return heaps_[kSmallRange].segments().empty() && heaps_[kLargeRange].segments().empty();
}

Block* PrivatePool::take(size_t size, Stream& stream) {
  Heap& heap = heaps_[range_for(size)];
  return has(TESSALLOC_POOL_NO_SPLIT) ? heap.take_whole(size, stream) : heap.take(size, stream);
}

Block* PrivatePool::grow(size_t size, Stream& stream, size_t limit, size_t keep_free) {
  // A source's memory need not be the device's.
  const size_t room =
      source_ ? saturating_sub(limit, holdings_.reserved()) : holdings_.room(limit, keep_free);
  if (!captures_at_start_) captures_at_start_ = ended_captures(stream.gpu().captures);
  if (is_plain()) return grow_plain(size, stream, room);
  // The headroom is tried before the pool turns to mapping.
  if (prefers_plain()) {
    Block* block = grow_plain(size, stream, room);
    if (block || keep_free > 0) return block;
  }
  return ranges_.grow(heaps_[range_for(size)], size, stream, room);
}

Block* PrivatePool::grow_if_plain_first(size_t size, Stream& stream, size_t limit) {
  if (is_plain() || !prefers_plain()) return nullptr;
  return grow_plain(size, stream, holdings_.room(limit, 0));
}

// Ever larger requests leave plain segments behind that none of them fits.
bool PrivatePool::prefers_plain() {
  if (!has(TESSALLOC_POOL_PLAIN_FIRST)) return false;
  const size_t room = holdings_.room(holdings_.limit(), 0);
  const BlockGuard guard(lock_);
  const size_t waste = saturating_sub(reserved_.current(), most_used_);
  return waste <= std::max(most_used_ / 2, room / 4);
}

Block* PrivatePool::grow_plain(size_t size, Stream& stream, size_t room) {
  Heap& heap = heaps_[range_for(size)];
  const uint64_t captures = ended_captures(stream.gpu().captures);
  const bool whole = has(TESSALLOC_POOL_NO_SPLIT);
  std::vector<size_t> sizes = plain_segment_sizes(size);
  if (whole) sizes = {sizes.back()};
  for (const size_t segment_size : sizes) {
    auto segment =
        segment_size <= room ? plain_.allocate(segment_size, range_for(size)) : std::nullopt;
    if (!segment) continue;
    segment->stream = &stream;
    captures_at_birth_[segment->base] = captures;
    const BlockGuard guard(lock_);
    Block* block = add_whole_segment(heap, *segment, whole ? segment_size : size, stream);
    note_use();
    return block;
  }
  return nullptr;
}

void PrivatePool::note_use() {
  size_t used = reserved_.current();
  for (const Heap& heap : heaps_) {
    heap.for_each_free_block(0, [&](const Block* block) { used -= block->size; });
  }
  most_used_ = std::max(most_used_, used);
}

bool PrivatePool::release_surplus(const Stream& caller) {
  if (source_) return false;
  size_t surplus = 0;
  {
    const BlockGuard guard(lock_);
    surplus = saturating_sub(reserved_.current(), most_used_);
  }
  const auto claim = claim_largest_uncaptured(caller.gpu().captures, surplus);
  if (claim) free_plain(*claim, &caller);
  return claim.has_value();
}

Block* PrivatePool::regrow(size_t size, Stream& stream, size_t limit) {
  while (release_uncaptured(size, stream)) {
    if (Block* block = grow(size, stream, limit, 0)) return block;
  }
  return nullptr;
}

// Any capture may have used a block that was live at the time, and nothing tells which did.
bool PrivatePool::is_uncaptured(uint64_t ended_before, const Captures& captures) const {
  return !in_graph && captures.ever_seen() == ended_before;
}

// Gives back at least `bytes`, if it can. False if nothing went.
bool PrivatePool::release_uncaptured(size_t bytes, const Stream& caller) {
  const Captures& captures = caller.gpu().captures;
  const size_t before = holdings_.reserved();
  while (holdings_.reserved() + bytes > before) {
    const auto claim = claim_largest_uncaptured(captures, SIZE_MAX);
    if (!claim) break;
    free_plain(*claim, &caller);
  }
  bool may_unmap = false;
  {
    const BlockGuard guard(lock_);
    may_unmap = captures_at_start_ && is_uncaptured(*captures_at_start_, captures);
  }
  if (may_unmap && !mapper_.is_frozen()) ranges_.release_idle();
  return holdings_.reserved() < before;
}

// Other threads may be taking blocks, so the search and the claim are under one lock.
std::optional<Claim> PrivatePool::claim_largest_uncaptured(const Captures& captures,
                                                           size_t at_most) {
  const BlockGuard guard(lock_);
  std::optional<Span> largest;
  for (const Heap& heap : heaps_) {
    for (const Span& whole : idle_whole_segments(heap)) {
      if (whole.segment().loan || !is_uncaptured(captures_at_birth_.at(whole.begin), captures))
        continue;
      if (whole.size() <= at_most && (!largest || whole.size() > largest->size())) largest = whole;
    }
  }
  return largest ? std::optional(begin_removal(*largest)) : std::nullopt;
}

Block* PrivatePool::add_borrowed(Block* loan, size_t size, Stream& stream) {
  const BlockGuard guard(lock_);
  loan->state = Block::kClosed;
  reserved_.add(range_for(size), loan->size);
  const Segment segment{loan->address, loan->size, Segment::kBorrowed, &stream, loan};
  return add_whole_segment(heaps_[range_for(size)], segment, size, stream);
}

void PrivatePool::release_idle() {
  // The pool has no user and each is a whole segment, so nothing can change them meanwhile.
  for (const Span& whole : idle_segments()) {
    whole.segment().loan ? return_borrowed(whole) : free_plain(claim_for_removal(whole), nullptr);
  }
  if (!mapper_.is_frozen()) ranges_.release_idle();
}

std::vector<Span> PrivatePool::idle_segments() {
  const BlockGuard guard(lock_);
  std::vector<Span> idle = idle_whole_segments(heaps_[kSmallRange]);
  for (const Span& whole : idle_whole_segments(heaps_[kLargeRange])) idle.push_back(whole);
  return idle;
}

Claim PrivatePool::claim_for_removal(const Span& whole) {
  const BlockGuard guard(lock_);
  return begin_removal(whole);
}

void PrivatePool::free_plain(const Claim& claim, const Stream* caller) {
  const Address base = claim.segment().base;
  plain_.free(claim, caller);
  captures_at_birth_.erase(base);
}

void PrivatePool::return_borrowed(const Span& whole) {
  const BlockGuard guard(lock_);
  Block* loan = whole.segment().loan;
  reserved_.remove(range_of(whole.segment().heap), loan->size);
  finish_removal(begin_removal(whole));
  loan->segment->owner->give(loan);
}

}  // namespace tessalloc
