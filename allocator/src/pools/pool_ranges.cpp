#include "pools/pool_ranges.h"

#include <algorithm>

#include "support/error.h"

namespace tessalloc {
namespace {

// Growing ahead by this share of the pool saves calls, and wastes no more than the share.
constexpr size_t kAheadDivisor = 64;
constexpr size_t kSmallDivisor = 16;  // of the addresses that a large segment gets

}  // namespace

Block* PoolRanges::grow(Heap& heap, size_t size, Stream& stream, size_t room) {
  Top& top = tops_[{&heap, &stream}];
  std::optional<Claim> claim;
  while (!claim) {
    {
      const BlockGuard guard(lock_);
      if (Block* block = heap.take(size, stream)) return block;
      Block* first = start_of_room(top, size);
      if (first) claim = claim_growth(top, first, size, room);
      if (first ? !claim : round_up(size, unit_) > room) return nullptr;
    }
    if (!claim) top = add_segment(heap, size, stream);
  }

  bool backed = false;
  const Address end = claim->pieces.back().block->end();
  work_on_claim(lock_, *claim,
                [&]() REQUIRES(growth_lock) { backed = back(top, end - top.address); });
  const BlockGuard guard(lock_);
  if (backed) return heap.fill(*claim, size, stream.mark());
  heap.restore(*claim);
  return nullptr;
}

Block* PoolRanges::start_of_room(const Top& top, size_t size) {
  if (!top.segment || top.address == top.segment->end()) return nullptr;
  Block* hole = top.segment->owner->hole_at(top.address);
  Block* first = hole->below && hole->below->state == Block::kFree ? hole->below : hole;
  return top.segment->end() - first->address >= size ? first : nullptr;
}

std::optional<Claim> PoolRanges::claim_growth(const Top& top, Block* first, size_t size,
                                              size_t room) const {
  const size_t lacking =
      round_up(std::max<size_t>(1, saturating_sub(first->address + size, top.address)), unit_);
  if (lacking > room) return std::nullopt;
  const size_t ahead =
      std::min({reserved_.current() / kAheadDivisor, room, top.segment->end() - top.address});
  const size_t growth = std::max(lacking, round_down(ahead, unit_));
  return top.segment->owner->claim({first, first->address, top.address + growth});
}

PoolRanges::Top PoolRanges::add_segment(Heap& heap, size_t size, Stream& stream) {
  const size_t ample = range_of(heap.id()) == kSmallRange ? ample_ / kSmallDivisor : ample_;
  Segment segment = mapper_.reserve(size, ample, unit_);
  segment.stream = &stream;
  const BlockGuard guard(lock_);
  return {segments_.emplace_back(&heap.add_segment(segment)), segment.base};
}

bool PoolRanges::back(Top& top, size_t size) {
  const auto memory = mapper_.create(size, range_of(top.segment->heap), &reserved_);
  if (!memory) return false;
  const Piece piece{top.address, *memory, top.segment};
  try {
    mapper_.map({{piece.address, size, memory->handle}}, top.segment->stream);
  } catch (...) {
    if (mapper_.is_mapped(piece.address) ||
        !succeeds([&]() REQUIRES(growth_lock) { mapper_.release(*memory); })) {
      stranded_.push_back(piece);
      top = {};  // the segment cannot grow past that address
    }
    throw;
  }
  pieces_.emplace(piece.address, piece);
  top.address += size;
  return true;
}

bool PoolRanges::vacate_if_idle(const Piece& piece) {
  const BlockGuard guard(lock_);
  Heap& heap = *piece.segment->owner;
  // One stream's free blocks have merged, so the first stands for the span.
  const auto span = heap.free_span(piece.address, piece.address + piece.memory.size);
  if (!span || !span->first->mark.finished()) return false;
  heap.vacate(heap.claim(*span));
  return true;
}

void PoolRanges::release_idle() {
  for (auto next = pieces_.begin(); next != pieces_.end();) {
    const auto entry = next++;
    const Piece& piece = entry->second;
    if (!vacate_if_idle(piece)) continue;
    tops_.erase({piece.segment->owner, piece.segment->stream});
    stranded_.push_back(piece);
    pieces_.erase(entry);
  }
  release_stranded();

  for (auto next = segments_.begin(); next != segments_.end();) {
    Segment& segment = **next;
    if (!mapper_.extents(segment.base, segment.end()).empty()) {
      ++next;
      continue;
    }
    tops_.erase({segment.owner, segment.stream});
    mapper_.free_addresses(segment.base);
    next = segments_.erase(next);
    const BlockGuard guard(lock_);
    segment.owner->remove_segment(segment);
  }
}

void PoolRanges::release_stranded() {
  for (; !stranded_.empty(); stranded_.pop_back()) {
    const Piece& piece = stranded_.back();
    if (mapper_.is_mapped(piece.address)) mapper_.unmap({piece.address}, nullptr);
    mapper_.release(piece.memory);
  }
}

size_t PoolRanges::stranded_bytes() const {
  size_t total = 0;
  for (const Piece& piece : stranded_) total += piece.memory.size;
  return total;
}

}  // namespace tessalloc
