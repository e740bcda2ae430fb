#include "plain/whole_segments.h"

#include <algorithm>

#include "support/error.h"

namespace tessalloc {
namespace {

// Lets mid-sized blocks share a segment, so that rounding wastes little.
constexpr size_t kSharedSegment = 20 * kMiB;

// To an observer, borrowed memory leaves its lender and is mapped here instead.
void report_whole(const Segment& segment, bool arrives) REQUIRES(block_lock) {
  const bool mapped = segment.kind == Segment::kBorrowed;
  const auto tell = [&](const Segment& where, bool gained) REQUIRES(block_lock) {
    const auto plain = gained ? TESSALLOC_SEGMENT_ALLOCATED : TESSALLOC_SEGMENT_FREED;
    const auto paged = gained ? TESSALLOC_SEGMENT_MAPPED : TESSALLOC_SEGMENT_UNMAPPED;
    where.owner->report(mapped ? paged : plain, where, segment.base, segment.size);
  };
  if (mapped && arrives) tell(*segment.loan->segment, false);
  tell(segment, arrives);
  if (mapped && !arrives) tell(*segment.loan->segment, true);
}

}  // namespace

std::vector<size_t> plain_segment_sizes(size_t block_size) {
  const size_t exact = round_up(block_size, kPlainUnit);
  if (block_size <= kLargestSmallBlock || block_size >= kSharedSegment / 2) return {exact};
  return {kSharedSegment, exact};
}

std::vector<Span> idle_whole_segments(const Heap& heap) {
  std::vector<Span> spans = heap.spans(is_finished, 0);
  const auto unfit = [](const Span& span) {
    return span.segment().kind == Segment::kMapped || span.size() < span.segment().size;
  };
  spans.erase(std::remove_if(spans.begin(), spans.end(), unfit), spans.end());
  return spans;
}

Block* add_whole_segment(Heap& heap, const Segment& segment, size_t size, Stream& stream) {
  const Segment& added = heap.add_segment(segment);
  report_whole(added, true);
  return heap.fill(heap.claim({added.first, added.base, added.end()}), size, stream.mark());
}

Claim begin_removal(const Span& whole) {
  const Segment& segment = whole.segment();
  Claim claim = segment.owner->claim(whole);
  report_whole(segment, false);
  return claim;
}

void finish_removal(const Claim& claim) {
  const Segment& segment = claim.segment();
  segment.owner->vacate(claim);
  segment.owner->remove_segment(segment);
}

PlainSource PlainSource::for_pool(Gauge& pool_share, const tessalloc_source* custom) const {
  PlainSource copy = *this;
  copy.pool_share_ = &pool_share;
  if (custom) copy.custom_ = *custom;
  return copy;
}

std::optional<Segment> PlainSource::allocate(size_t size, SizeRange range) {
  tallies_.add(Tallies::kDriverCalls);
  const Address base = custom_
                           ? reinterpret_cast<Address>(custom_->allocate(custom_->context, size))
                           : driver_.allocate_plain(size).value_or(0);
  if (!base) return std::nullopt;
  holdings_.add_reserved(range, size, pool_share_);
  return Segment{base, size, Segment::kPlain};
}

void PlainSource::free(const Claim& claim, const Stream* caller) {
  const Segment& segment = claim.segment();
  try {
    work_.count_blocking_call(caller);
    free_memory(segment.base);
  } catch (...) {
    const BlockGuard guard(lock_);
    report_whole(segment, true);
    segment.owner->restore(claim);
    throw;
  }
  holdings_.remove_reserved(range_of(segment.heap), segment.size, pool_share_);
  tallies_.add(Tallies::kUnmappedBytes, segment.size);
  const BlockGuard guard(lock_);
  finish_removal(claim);
}

void PlainSource::free_all(const Heap& heap) {
  for (const Segment& segment : heap.segments()) {
    if (segment.kind == Segment::kPlain) succeeds([&] { free_memory(segment.base); });
  }
}

void PlainSource::free_memory(Address base) {
  custom_ ? custom_->free(custom_->context, reinterpret_cast<void*>(base))
          : driver_.free_plain(base);
}

}  // namespace tessalloc
