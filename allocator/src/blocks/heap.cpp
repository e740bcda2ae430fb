#include "blocks/heap.h"

namespace tessalloc {

Segment& Heap::add_segment(const Segment& wanted) {
  Block* hole = blocks_.take();
  Segment& segment = segments_.emplace_back(wanted);
  segment.heap = id_;
  segment.owner = this;
  segment.first = hole;
  segment.serial = journal_.next_serial();
  *hole = {};
  hole->address = segment.base;
  hole->size = segment.size;
  hole->segment = &segment;
  make_hole(hole);
  return segment;
}

void Heap::remove_segment(const Segment& segment) {
  holes_.remove(segment.first);
  blocks_.give(segment.first);
  segments_.remove_if([gone = &segment](const Segment& other) { return &other == gone; });
}

std::vector<Span> Heap::spans(const Usable& usable, size_t smallest_seed) const {
  const auto is_open = [&](const Block* block) {
    return block &&
           (block->state == Block::kHole || (block->state == Block::kFree && usable(block->mark)));
  };
  std::vector<Span> found;
  const auto grow_from = [&](Block* seed) {
    if (!is_open(seed)) return;
    Block* first = seed;
    while (is_open(first->below)) {
      first = first->below;
      // Only the lowest seed of a span reports it.
      if (first->state == Block::kHole || first->size >= smallest_seed) return;
    }
    const Block* last = seed;
    while (is_open(last->above)) last = last->above;
    found.push_back({first, first->address, last->end()});
  };
  for (Block* hole = holes_.front(); hole; hole = hole->next) grow_from(hole);
  for_each_free_block(smallest_seed, grow_from);
  return found;
}

void Heap::adopt_finished(Stream& stream) {
  std::vector<Block*> finished;
  for_each_free_block(0, [&](Block* block) REQUIRES(block_lock) {
    if (block->mark.stream != &stream && block->mark.finished()) finished.push_back(block);
  });
  for (Block* block : finished) hand_over(block, {&stream, 0});
}

Block* Heap::take_finished(size_t size, Stream& stream) {
  Block* best = nullptr;
  for (const size_t owner : owners_) {
    Block* block = bins_[owner]->empty() ? nullptr : bins_[owner]->find(size);
    if (block && block->mark.finished() && (!best || block->size < best->size)) best = block;
  }
  if (!best) return nullptr;
  hand_over(best, {&stream, 0});
  return take(size, stream);
}

void Heap::hand_over(Block* free, Mark mark) {
  unlist(free);
  free->mark = mark;
  give(free);
}

void Heap::drop_empty_bins() {
  for (const size_t owner : owners_) {
    if (bins_[owner]->empty()) bins_[owner].reset();
  }
  const auto is_gone = [&](size_t owner) { return !bins_[owner]; };
  owners_.erase(std::remove_if(owners_.begin(), owners_.end(), is_gone), owners_.end());
}

void Heap::disown_free_blocks(Stream& nobody) {
  std::vector<Block*> owned;
  for (const size_t owner : owners_) {
    if (owner == nobody.index()) continue;
    bins_[owner]->for_each_at_least(0, [&](Block* block) { owned.push_back(block); });
  }
  for (Block* block : owned) hand_over(block, {&nobody, block->mark.tick});
  drop_empty_bins();
}

std::optional<Span> Heap::free_span(Address begin, Address end) const {
  for (const Segment& segment : segments_) {
    if (begin < segment.base || end > segment.end()) continue;
    Span span{segment.first, begin, end};
    while (span.first->end() <= begin) span.first = span.first->above;
    bool all_free = true;
    span.for_each_block([&](const Block& block) { all_free &= block.state == Block::kFree; });
    if (all_free) return span;
  }
  return std::nullopt;
}

void Heap::close_holes() {
  while (Block* hole = holes_.front()) {
    holes_.remove(hole);
    hole->state = Block::kClosed;
  }
}

Block* Heap::hole_at(Address address) const {
  Block* hole = holes_.front();
  while (address < hole->address || address >= hole->end()) hole = hole->next;
  return hole;
}

Claim Heap::claim(const Span& span) {
  Claim claim;
  for (Block* block = span.first; block && block->address < span.end; block = block->above) {
    if (block->end() <= span.begin) continue;
    unlist(block);
    if (block->address < span.begin) {
      Block* wanted = split(block, span.begin);
      list(block);
      block = wanted;
    }
    if (block->end() > span.end) list(split(block, span.end));
    claim.pieces.push_back({block, block->state == Block::kHole});
    block->state = Block::kTaken;
  }
  return claim;
}

Block* Heap::fill(const Claim& claim, size_t size, Mark mark) {
  for (const auto& [piece, was_hole] : claim.pieces) {
    if (!was_hole || piece->segment->kind != Segment::kMapped) continue;
    report(TESSALLOC_SEGMENT_MAPPED, *piece->segment, piece->address, piece->size);
  }
  Block* block = fuse(claim);
  block->mark = mark;
  if (block->size > size) give(split(block, block->address + size));
  return block;
}

void Heap::vacate(const Claim& claim) {
  Block* block = fuse(claim);
  if (block->segment->kind == Segment::kMapped) {
    report(TESSALLOC_SEGMENT_UNMAPPED, *block->segment, block->address, block->size);
  }
  make_hole(block);
}

void Heap::restore(const Claim& claim) {
  for (const auto& [block, was_hole] : claim.pieces) was_hole ? make_hole(block) : give(block);
}

void Heap::report(tessalloc_action action, const Segment& segment, Address begin,
                  size_t size) const {
  if (journal_.observed()) journal_.report(action, begin, size, segment.stream, pool_);
}

void Heap::add_bins(const Stream& stream) {
  bins_.resize(std::max(bins_.size(), stream.index() + 1));
  auto bins = std::make_unique<FreeBins>();
  owners_.insert(std::upper_bound(owners_.begin(), owners_.end(), stream.index()), stream.index());
  bins_[stream.index()] = std::move(bins);
}

Block* Heap::split(Block* block, Address at) {
  Block* upper = cut_top(block, block->end() - at);
  upper->state = block->state;
  block->size -= upper->size;
  return upper;
}

Block* Heap::fuse(const Claim& claim) {
  Block* whole = claim.pieces.back().block;
  for (size_t i = 1; i < claim.pieces.size(); ++i) whole->size += absorb_below(whole);
  return whole;
}

void Heap::list(Block* block) {
  if (block->state == Block::kHole) {
    holes_.push_front(block);
  } else {
    bins_of(*block->mark.stream).insert(block);
  }
}

void Heap::unlist(Block* block) {
  if (block->state == Block::kHole) {
    holes_.remove(block);
  } else {
    bins_of(*block->mark.stream).remove(block);
  }
}

void Heap::make_hole(Block* block) {
  if (block->below && block->below->state == Block::kHole) {
    holes_.remove(block->below);
    block->size += absorb_below(block);
  }
  if (block->above && block->above->state == Block::kHole) {
    block = block->above;
    holes_.remove(block);
    block->size += absorb_below(block);
  }
  block->state = Block::kHole;
  block->mark = {};
  holes_.push_front(block);
}

}  // namespace tessalloc
