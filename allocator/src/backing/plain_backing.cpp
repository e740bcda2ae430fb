#include "backing/plain_backing.h"

#include <algorithm>
#include <optional>

#include "backing/segments.h"
#include "support/error.h"

namespace tessalloc {

PlainBacking::~PlainBacking() {
  for (Heap& heap : state_.heaps) {
    for (const Segment& segment : heap.segments()) {
      if (segment.kind != Segment::kPlain) continue;
      succeeds([&] { state_.driver.free_plain(segment.base); });
    }
  }
}

Block* PlainBacking::supply(const Request& request) {
  if (Block* block = reuse(request)) return block;
  std::vector<size_t> sizes = plain_segment_sizes(request.size);
  do {
    for (const size_t size : sizes) {
      if (Block* block = add_segment(request, size)) return block;
    }
    sizes = {sizes.back()};
  } while (request.urgent && request.may_unmap && release_largest_idle_segment(&request.stream));
  return nullptr;
}

Block* PlainBacking::spill(const Request&, size_t) {
  throw Error(TESSALLOC_UNSUPPORTED, "plain segments cannot spill");
}

void PlainBacking::release_idle(size_t bytes) {
  while (bytes > 0) {
    const size_t released = release_largest_idle_segment(nullptr);
    if (released == 0) return;
    bytes = saturating_sub(bytes, released);
  }
}

size_t PlainBacking::largest_available(size_t limit) {
  size_t largest = round_down(state_.room(limit, 0), plain_segment_sizes(1).back());
  const std::lock_guard lock(state_.lock);
  for (const Span& span : state_.heaps[kLargeHeap].spans(is_any, 0)) {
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
  return heap.fill(heap.claim(*best), request.size, request.stream.mark());
}

Block* PlainBacking::add_segment(const Request& request, size_t size) {
  if (size > state_.room(request.limit, request.keep_free)) return nullptr;
  state_.tally(&Tallies::driver_calls);
  const auto base = state_.driver.allocate_plain(size);
  if (!base) return nullptr;
  state_.add_reserved(request.pool, size);
  return add_backed_segment(state_, state_.heaps[own_heap(request.pool)],
                            {*base, size, Segment::kPlain}, request.size, request.stream);
}

size_t PlainBacking::release_largest_idle_segment(const Stream* caller) {
  std::unique_lock lock(state_.lock);
  std::optional<Span> largest;
  for (const Heap& heap : state_.heaps) {
    for (const Span& span : idle_backed_segments(heap)) {
      if (!largest || span.size() > largest->size()) largest = span;
    }
  }
  if (!largest) return 0;
  const Segment segment = largest->segment();
  remove_backed_segment(lock, *largest, [&] {
    state_.tally_blocking_call(caller);
    state_.driver.free_plain(segment.base);
    state_.remove_reserved(pool_of(segment.heap), segment.size);
  });
  state_.tallies.unmapped_bytes += segment.size;
  return segment.size;
}

}  // namespace tessalloc
