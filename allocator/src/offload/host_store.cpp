#include "offload/host_store.h"

#include <algorithm>

#include "os/host_memory.h"
#include "support/error.h"

namespace tessalloc {

HostStore::~HostStore() {
  for (const auto& segment : segments_) {
    if (!segment.second.pageable) succeeds([&] { driver_.free_pinned(segment.first); });
  }
}

HostCopy HostStore::take(size_t size, size_t budget) {
  if (used_ + size > pinned_) pin(used_ + size - pinned_, budget, true);
  HostCopy copy;
  for (auto& [base, segment] : segments_) {
    while (size > 0 && !segment.gaps.empty()) {
      const auto [gap, length] = *segment.gaps.begin();
      size -= copy.emplace_back(cut(segment, gap, std::min(size, length))).size;
    }
  }
  return copy;
}

HostCopy HostStore::take_in_one_piece(size_t size, size_t budget) {
  if (const auto piece = cut_best_fit(size)) return {*piece};
  // Idle segments are too short for it, so they make way.
  const size_t needed = std::max(most_used_, used_ + size);
  unpin_idle(saturating_sub(std::min(budget, needed + needed / 8), size));
  pin(size, budget, false);
  return {cut_best_fit(size).value()};  // NOLINT(bugprone-unchecked-optional-access): just pinned
}

std::optional<Piece> HostStore::cut_best_fit(size_t size) {
  Segment* holder = nullptr;
  Piece best{0, SIZE_MAX};
  for (auto& [base, segment] : segments_) {
    for (const auto& [gap, length] : segment.gaps) {
      if (segment.pageable || length < size || length >= best.size) continue;
      holder = &segment;
      best = {gap, length};
    }
  }
  return holder ? std::optional(cut(*holder, best.address, size)) : std::nullopt;
}

Piece HostStore::cut(Segment& segment, Address gap, size_t size) {
  const size_t rest = segment.gaps.extract(gap).mapped() - size;
  if (rest > 0) segment.gaps.emplace(gap + size, rest);
  used_ += size;
  most_used_ = std::max(most_used_, used_);
  return {gap, size};
}

void HostStore::give_back(const HostCopy& copy) {
  for (const Piece& piece : copy) {
    auto& gaps = std::prev(segments_.upper_bound(piece.address))->second.gaps;
    auto gap = gaps.emplace(piece.address, piece.size).first;
    if (const auto next = gaps.extract(piece.address + piece.size)) gap->second += next.mapped();
    if (gap != gaps.begin() && std::prev(gap)->first + std::prev(gap)->second == gap->first) {
      std::prev(gap)->second += gap->second;
      gaps.erase(gap);
    }
    used_ -= piece.size;
  }
}

void HostStore::pin(size_t size, size_t budget, bool may_be_pageable) {
  if (pinned_ + size > budget) {
    throw Error(TESSALLOC_OUT_OF_MEMORY, "its budget of " + format_size(budget) + " is too small");
  }
  const size_t spare = os::host_memory_to_spare();
  // A little more than is needed keeps the segments few.
  const size_t generous = round_down(std::min({pinned_ / 16, budget - pinned_, spare}), 4 * kKiB);
  size = std::max(size, generous);
  auto base = size <= spare ? driver_.allocate_pinned(size) : std::nullopt;
  Segment segment{size, {}, {}};
  if (!base && size <= spare && may_be_pageable) {
    segment.pageable.reset(new (std::nothrow) char[size]);
    if (segment.pageable) base = reinterpret_cast<Address>(segment.pageable.get());
  }
  if (!base) throw Error(TESSALLOC_OUT_OF_MEMORY, "the host is short of memory too");
  pageable_segments_ += segment.pageable ? 1 : 0;
  segment.gaps.emplace(*base, size);
  segments_.emplace(*base, std::move(segment));
  pinned_ += size;
  most_pinned_ = std::max(most_pinned_, pinned_);
}

void HostStore::unpin_idle(size_t down_to) {
  for (auto at = segments_.begin(); at != segments_.end() && pinned_ > down_to;) {
    const Segment& segment = at->second;
    const bool is_idle = !segment.gaps.empty() && segment.gaps.begin()->second == segment.size;
    const auto free = [&] {
      segment.pageable ? driver_.synchronize() : driver_.free_pinned(at->first);
    };
    if (is_idle && succeeds(free)) {
      pageable_segments_ -= segment.pageable ? 1 : 0;
      pinned_ -= segment.size;
      at = segments_.erase(at);
    } else {
      ++at;
    }
  }
}

}  // namespace tessalloc
