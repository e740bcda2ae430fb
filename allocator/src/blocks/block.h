#pragma once

#include <cstddef>
#include <cstdint>

#include "streams/stream.h"
#include "support/gauge.h"
#include "support/units.h"

namespace tessalloc {

constexpr size_t kAlignment = 512;  // as in PyTorch

// Small blocks have their own pages, so that a few survivors cannot pin those of large tensors.
constexpr size_t kLargestSmallBlock = kMiB;

constexpr Pool pool_for(size_t size) {
  return size <= kLargestSmallBlock ? kSmallPool : kLargePool;
}

// A pool's own heap has the pool's number. For the third, see Note [Loans].
enum HeapId : uint8_t { kSmallHeap = kSmallPool, kLargeHeap = kLargePool, kLoanHeap, kHeaps };

constexpr HeapId own_heap(Pool pool) { return static_cast<HeapId>(pool); }
constexpr Pool pool_of(HeapId heap) { return heap == kSmallHeap ? kSmallPool : kLargePool; }

struct Segment;
struct Slab;
struct StreamUse;

// A stretch of a segment, or a cell of a slab.
struct Block {
  enum State : uint8_t {
    kTaken,  // live, a slab, or being backed
    kFree,
    kHole,  // addresses without usable pages; starts and ends on a page boundary
  };

  Address end() const { return address + size; }

  Address address = 0;
  size_t size = 0;
  Block* prev = nullptr;  // in whichever list holds it
  Block* next = nullptr;
  Block* below = nullptr;  // neighbours in the segment
  Block* above = nullptr;
  Mark mark;  // the stream that owns it and, once it is freed, its last use there
  size_t requested = 0;
  Segment* segment = nullptr;
  Slab* slab = nullptr;       // cells only
  StreamUse* uses = nullptr;  // from record_stream
  uint16_t bin = 0;
  State state = kTaken;
};

// A contiguous range of addresses, tiled by blocks.
struct Segment {
  Address base = 0;
  size_t size = 0;
  HeapId heap = kLargeHeap;
  Block* first = nullptr;
};

}  // namespace tessalloc
