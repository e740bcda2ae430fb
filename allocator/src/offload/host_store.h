#pragma once

#include <map>
#include <memory>
#include <vector>

#include "blocks/pinned_heap.h"
#include "driver/driver.h"

namespace tessalloc {

struct Piece {
  Address address;
  size_t size;
};
using HostCopy = std::vector<Piece>;

// Pinned memory for offloaded tensors. Pinning is several times slower than copying, so a copy may
// lie in pieces: any free byte then serves any tensor, and changing shapes pin nothing anew.
// All copies run on one stream, so what is given back may be taken again at once. Where the driver
// pins no more, `take` goes on with pageable memory, which counts as pinned.
class HostStore {
 public:
  explicit HostStore(Driver& driver) : driver_(driver) {}
  ~HostStore();
  HostStore(const HostStore&) = delete;
  HostStore& operator=(const HostStore&) = delete;

  // These two throw the cause if the budget or the host has no room. The second may wait for the
  // device.
  HostCopy take(size_t size, size_t budget);
  HostCopy take_in_one_piece(size_t size, size_t budget);
  void give_back(const HostCopy& copy);

  // Waits for the device if it unpins anything.
  void unpin_idle(size_t down_to);

  size_t pinned() const { return pinned_; }
  bool has_pageable() const { return !pageable_.empty(); }
  size_t used() const { return used_; }
  size_t most_pinned() const { return most_pinned_; }
  size_t most_used() const { return most_used_; }

 private:
  // The heap keeps its two ranges apart, which here are the two kinds of memory.
  static constexpr SizeRange kPinned = kLargeRange, kPageable = kSmallRange;

  void pin(size_t size, size_t budget, bool may_be_pageable);
  Piece count(Piece taken);

  Driver& driver_;
  PinnedHeap heap_;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): it stays untouched
  std::map<Address, std::unique_ptr<char[]>> pageable_;
  size_t pinned_ = 0, used_ = 0, most_pinned_ = 0, most_used_ = 0;
};

}  // namespace tessalloc
