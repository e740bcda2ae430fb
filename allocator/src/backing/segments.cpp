#include "backing/segments.h"

#include <algorithm>

#include "support/error.h"

namespace tessalloc {
namespace {

constexpr size_t kPlainUnit = 2 * kMiB;
// Lets mid-sized blocks share a segment, so that rounding wastes little.
constexpr size_t kSharedSegment = 20 * kMiB;

// To an observer, borrowed memory leaves its lender and is mapped here instead.
void report_whole(const Segment& segment, bool arrives) {
  const bool mapped = segment.kind == Segment::kBorrowed;
  const auto tell = [&](const Segment& where, bool gained) {
    const auto plain = gained ? TESSALLOC_SEGMENT_ALLOCATED : TESSALLOC_SEGMENT_FREED;
    const auto paged = gained ? TESSALLOC_SEGMENT_MAPPED : TESSALLOC_SEGMENT_UNMAPPED;
    where.owner->report(mapped ? paged : plain, where, segment.base, segment.size);
  };
  if (mapped && arrives) tell(*segment.loan->segment, false);
  tell(segment, arrives);
  if (mapped && !arrives) tell(*segment.loan->segment, true);
}

}  // namespace

Segment reserve_segment(DeviceState& state, size_t least, size_t ample, size_t unit) {
  least = round_up(least, unit);
  for (size_t size = std::max(least, round_up(ample, unit));;
       size = std::max(least, round_down(size / 4, unit))) {
    try {
      state.tally(&Tallies::driver_calls);
      return {state.driver.reserve_addresses(size), size};
    } catch (const Error& error) {
      // Addresses run short under `ulimit -v` and on some embedded devices.
      if (error.status() != TESSALLOC_OUT_OF_MEMORY || size == least) throw;
    }
  }
}

std::vector<size_t> plain_segment_sizes(size_t block_size) {
  const size_t exact = round_up(block_size, kPlainUnit);
  if (block_size <= kLargestSmallBlock || block_size >= kSharedSegment / 2) return {exact};
  return {kSharedSegment, exact};
}

Block* add_backed_segment(DeviceState& state, Heap& heap, const Segment& segment, size_t size,
                          Stream& stream) {
  const std::lock_guard lock(state.lock);
  const Segment& added = heap.add_segment(segment);
  report_whole(added, true);
  return heap.fill(heap.claim({added.first, added.base, added.end()}), size, stream.mark());
}

std::vector<Span> idle_backed_segments(const Heap& heap) {
  std::vector<Span> spans = heap.spans(is_finished, 0);
  const auto unfit = [](const Span& span) {
    return span.segment().kind == Segment::kMapped || span.size() < span.segment().size;
  };
  spans.erase(std::remove_if(spans.begin(), spans.end(), unfit), spans.end());
  return spans;
}

void remove_backed_segment(std::unique_lock<SpinLock>& lock, const Span& whole,
                           const std::function<void()>& release) {
  const Segment& segment = whole.segment();
  Heap& heap = *segment.owner;
  const Claim claim = heap.claim(whole);
  report_whole(segment, false);
  lock.unlock();
  try {
    release();
  } catch (...) {
    lock.lock();
    report_whole(segment, true);
    heap.restore(claim);
    throw;
  }
  lock.lock();
  heap.vacate(claim);
  heap.remove_segment(segment);
}

}  // namespace tessalloc
