#include "pools/mapped_ranges.h"

#include <algorithm>

#include "backing/segments.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// Growing ahead by this share of the pool saves calls, and wastes no more than the share.
constexpr size_t kAheadDivisor = 64;
constexpr size_t kSmallDivisor = 16;  // of the addresses that a large segment gets

}  // namespace

MappedRanges::~MappedRanges() {
  for (const auto& [address, piece] : pieces_) stranded_.push_back(piece);
  succeeds([&] { release_stranded(); });
  for (const Segment* segment : segments_) {
    succeeds([&] { state_.driver.free_addresses(segment->base, segment->size); });
  }
}

Block* MappedRanges::grow(Heap& heap, size_t size, Stream& stream, size_t room) {
  const size_t unit = state_.traits.granularity;
  Top& top = tops_[{&heap, &stream}];
  std::unique_lock lock(state_.lock);
  if (Block* block = heap.take(size, stream)) return block;
  Block* first = start_of_room(top);
  if (!first || top.segment->end() - first->address < size) {
    if (round_up(size, unit) > room) return nullptr;
    lock.unlock();
    Segment& segment = add_segment(heap, size, stream);
    top = {&segment, segment.base};
    lock.lock();
    first = segment.first;
  }
  const size_t lacking =
      round_up(std::max<size_t>(1, saturating_sub(first->address + size, top.address)), unit);
  if (lacking > room) return nullptr;
  const size_t ahead =
      std::min({reserved_.current() / kAheadDivisor, room, top.segment->end() - top.address});
  const size_t growth = std::max(lacking, round_down(ahead, unit));
  const Claim claim = heap.claim({first, first->address, top.address + growth});

  lock.unlock();
  bool backed = false;
  try {
    backed = back(top, growth);
  } catch (...) {
    lock.lock();
    heap.restore(claim);
    throw;
  }
  lock.lock();
  if (backed) return heap.fill(claim, size, stream.mark());
  heap.restore(claim);
  return nullptr;
}

Block* MappedRanges::start_of_room(const Top& top) {
  if (!top.segment || top.address == top.segment->end()) return nullptr;
  Block* hole = top.segment->owner->hole_at(top.address);
  return hole->below && hole->below->state == Block::kFree ? hole->below : hole;
}

Segment& MappedRanges::add_segment(Heap& heap, size_t size, Stream& stream) {
  const size_t ample = pool_of(heap.id()) == kSmallPool ? ample_ / kSmallDivisor : ample_;
  Segment segment = reserve_segment(state_, size, ample, state_.traits.granularity);
  segment.stream = &stream;
  const std::lock_guard lock(state_.lock);
  return *segments_.emplace_back(&heap.add_segment(segment));
}

bool MappedRanges::back(Top& top, size_t size) {
  state_.tally(&Tallies::driver_calls);
  const auto handle = state_.driver.create_page(size);
  if (!handle) return false;
  state_.add_reserved(pool_of(top.segment->heap), size, &reserved_);
  Piece piece{{top.address, size, *handle}, top.segment, false};
  try {
    state_.tally(&Tallies::driver_calls);
    state_.driver.map(top.address, size, *handle);
    piece.mapped = true;
    state_.tally_blocking_call(top.segment->stream);
    state_.driver.grant_access(top.address, size, state_.accessors);
  } catch (...) {
    stranded_.push_back(piece);
    // If the address stays occupied, the segment cannot grow past it.
    succeeds([&] {
      if (!state_.in_capture(top.segment->stream)) release_stranded();
    });
    if (!stranded_.empty()) top = {};
    throw;
  }
  pieces_.emplace(top.address, piece);
  top.address += size;
  return true;
}

void MappedRanges::release_idle() {
  for (auto next = pieces_.begin(); next != pieces_.end();) {
    const auto piece = next++;
    const Extent& extent = piece->second.extent;
    Heap& heap = *piece->second.segment->owner;
    const std::lock_guard lock(state_.lock);
    const auto span = heap.free_span(extent.address, extent.end());
    if (!span || !span->first->mark.finished()) continue;  // one stream's free blocks have merged
    heap.vacate(heap.claim(*span));
    tops_.erase({&heap, piece->second.segment->stream});
    stranded_.push_back(piece->second);
    pieces_.erase(piece);
  }
  release_stranded();

  for (auto next = segments_.begin(); next != segments_.end();) {
    Segment& segment = **next;
    if (!extents(segment.base, segment.end()).empty()) {
      ++next;
      continue;
    }
    tops_.erase({segment.owner, segment.stream});
    state_.tally(&Tallies::driver_calls);
    state_.driver.free_addresses(segment.base, segment.size);
    next = segments_.erase(next);
    const std::lock_guard lock(state_.lock);
    segment.owner->remove_segment(segment);
  }
}

void MappedRanges::release_stranded() {
  for (; !stranded_.empty(); stranded_.pop_back()) {
    Piece& piece = stranded_.back();
    if (piece.mapped) {
      state_.tally_blocking_call(nullptr);
      state_.driver.unmap(piece.extent.address, piece.extent.size);
      state_.tally(&Tallies::unmapped_bytes, piece.extent.size);
      piece.mapped = false;
    }
    state_.tally(&Tallies::driver_calls);
    state_.driver.release_page(piece.extent.handle);
    state_.remove_reserved(pool_of(piece.segment->heap), piece.extent.size, &reserved_);
  }
}

void MappedRanges::allow_peer(int peer) {
  for (const auto& [address, piece] : pieces_) {
    state_.tally_blocking_call(nullptr);
    state_.driver.grant_access(address, piece.extent.size, {peer});
  }
}

std::vector<Extent> MappedRanges::extents(Address begin, Address end) const {
  auto piece = pieces_.upper_bound(begin);
  if (piece != pieces_.begin() && std::prev(piece)->second.extent.end() > begin) --piece;
  std::vector<Extent> found;
  for (; piece != pieces_.end() && piece->first < end; ++piece)
    found.push_back(piece->second.extent);
  return found;
}

size_t MappedRanges::stranded_bytes() const {
  size_t total = 0;
  for (const Piece& piece : stranded_) total += piece.extent.size;
  return total;
}

}  // namespace tessalloc
