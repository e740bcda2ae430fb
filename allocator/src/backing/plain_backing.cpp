#include "backing/plain_backing.h"

#include <algorithm>
#include <optional>

#include "support/error.h"

namespace tessalloc {
namespace {

constexpr size_t kUnit = 2 * kMiB;
// Lets mid-sized blocks share a segment, so that rounding wastes little.
constexpr size_t kSharedSegment = 20 * kMiB;

}  // namespace

PlainBacking::~PlainBacking() {
  for (Heap& heap : state_.heaps) {
    for (const Segment& segment : heap.segments()) {
      succeeds([&] { state_.driver.free_plain(segment.base); });
    }
  }
}

Block* PlainBacking::supply(const Request& request) {
  if (Block* block = reuse(request)) return block;
  if (request.pool == kLargePool && request.size <= kSharedSegment / 2) {
    if (Block* block = add_segment(request, kSharedSegment)) return block;
  }
  do {
    if (Block* block = add_segment(request, round_up(request.size, kUnit))) return block;
  } while (request.urgent && release_largest_idle_segment(&request.stream));
  return nullptr;
}

void PlainBacking::release_idle() {
  while (release_largest_idle_segment(nullptr)) {
  }
}

size_t PlainBacking::largest_available(size_t limit) {
  size_t largest =
      round_down(std::min(permitted_growth(limit), state_.driver.available_bytes()), kUnit);
  const std::lock_guard lock(state_.lock);
  for (const Span& span : state_.heaps[kLargeHeap].spans([](const Mark&) { return true; }, 0)) {
    largest = std::max(largest, span.size());
  }
  return largest;
}

Block* PlainBacking::reuse(const Request& request) {
  const std::lock_guard lock(state_.lock);
  Heap& heap = state_.heaps[own_heap(request.pool)];
  std::optional<Span> best;
  const auto usable = [&](const Mark& mark) { return request.can_use(mark); };
  for (const Span& span : heap.spans(usable, request.smallest_seed())) {
    if (span.size() >= request.size && (!best || span.size() < best->size())) best = span;
  }
  if (!best) return nullptr;
  best->end = best->begin + request.size;
  Prerequisites prerequisites(request.stream);
  best->for_each_block([&](const Block& block) { prerequisites.add(block.mark); });
  state_.tallies.stream_waits += prerequisites.enforce();
  return heap.fill(heap.claim(*best), request.size, request.stream.mark());
}

Block* PlainBacking::add_segment(const Request& request, size_t size) {
  if (size > permitted_growth(request.limit)) return nullptr;
  state_.tally(&Tallies::driver_calls);
  const auto base = state_.driver.allocate_plain(size);
  if (!base) return nullptr;
  state_.add_reserved(request.pool, size);
  const std::lock_guard lock(state_.lock);
  Heap& heap = state_.heaps[own_heap(request.pool)];
  const Span whole{heap.add_segment(*base, size).first, *base, *base + size};
  return heap.fill(heap.claim(whole), request.size, request.stream.mark());
}

bool PlainBacking::release_largest_idle_segment(const Stream* caller) {
  std::unique_lock lock(state_.lock);
  std::optional<Span> largest;
  for (const Heap& heap : state_.heaps) {
    for (const Span& span : heap.spans([](const Mark& mark) { return mark.finished(); }, 0)) {
      if (span.size() < span.segment().size) continue;
      if (!largest || span.size() > largest->size()) largest = span;
    }
  }
  if (!largest) return false;
  const Segment& segment = largest->segment();
  Heap& heap = state_.heaps[segment.heap];
  const Claim claim = heap.claim(*largest);

  lock.unlock();
  try {
    state_.tally_blocking_call(caller);
    state_.driver.free_plain(segment.base);
  } catch (...) {
    lock.lock();
    heap.restore(claim);
    throw;
  }
  state_.remove_reserved(pool_of(segment.heap), segment.size);
  lock.lock();
  state_.tallies.unmapped_bytes += segment.size;
  heap.vacate(claim);
  heap.remove_segment(segment);
  return true;
}

size_t PlainBacking::permitted_growth(size_t limit) {
  const std::lock_guard lock(state_.lock);
  return saturating_sub(limit, state_.reserved_bytes.current());
}

}  // namespace tessalloc
