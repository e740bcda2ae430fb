#include "offload/host_store.h"

#include <algorithm>

#include "os/host_memory.h"
#include "support/error.h"

namespace tessalloc {

HostStore::~HostStore() {
  for (const auto& segment : heap_.segments()) {
    if (segment.range == kPinned) succeeds([&] { driver_.free_pinned(segment.base); });
  }
}

HostCopy HostStore::take(size_t size, size_t budget) {
  if (used_ + size > pinned_) pin(used_ + size - pinned_, budget, true);
  HostCopy copy;
  for (const SizeRange kind : {kPinned, kPageable}) {
    while (const auto piece = heap_.take_lowest(kind, size)) {
      size -= copy.emplace_back(count({piece->first, piece->second})).size;
    }
  }
  return copy;
}

HostCopy HostStore::take_in_one_piece(size_t size, size_t budget) {
  for (;;) {
    // A block that is as young as can be goes to the start of its gap.
    if (const auto address = heap_.take(kPinned, size, UINT64_MAX))
      return {count({*address, size})};
    // Idle segments are too short for it, so they make way.
    const size_t needed = std::max(most_used_, used_ + size);
    unpin_idle(saturating_sub(std::min(budget, needed + needed / 8), size));
    pin(size, budget, false);
  }
}

Piece HostStore::count(Piece taken) {
  used_ += taken.size;
  most_used_ = std::max(most_used_, used_);
  return taken;
}

void HostStore::give_back(const HostCopy& copy) {
  for (const Piece& piece : copy) {
    heap_.give_back(piece.address);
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
  if (const auto base = size <= spare ? driver_.allocate_pinned(size) : std::nullopt) {
    heap_.add({*base, size, kPinned});
  } else if (char* memory =
                 size <= spare && may_be_pageable ? new (std::nothrow) char[size] : nullptr) {
    const auto address = reinterpret_cast<Address>(memory);
    pageable_[address].reset(memory);
    heap_.add({address, size, kPageable});
  } else {
    throw Error(TESSALLOC_OUT_OF_MEMORY, "the host is short of memory too");
  }
  pinned_ += size;
  most_pinned_ = std::max(most_pinned_, pinned_);
}

void HostStore::unpin_idle(size_t down_to) {
  for (const SizeRange kind : {kPageable, kPinned}) {
    while (const auto idle = heap_.remove_idle(kind, [&](size_t) { return pinned_ > down_to; })) {
      if (!succeeds(
              [&] { kind == kPinned ? driver_.free_pinned(idle->base) : driver_.synchronize(); })) {
        return heap_.add(*idle);
      }
      pageable_.erase(idle->base);
      pinned_ -= idle->size;
    }
  }
}

}  // namespace tessalloc
