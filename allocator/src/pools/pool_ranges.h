#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "blocks/heap.h"
#include "mapping/mapper.h"

namespace tessalloc {

// The expandable segments of one private pool: one for each stream and heap, growing at its top.
// Its handles are just as large as needed, since they never have to fit anywhere else.
class PoolRanges {
 public:
  // `unit` is the driver's granularity, and `ample` is how many addresses a large segment gets.
  PoolRanges(BlockLock& lock, Mapper& mapper, Gauge& reserved, size_t unit, size_t ample)
      : lock_(lock), mapper_(mapper), reserved_(reserved), unit_(unit), ample_(ample) {}

  // A taken block, or null if that needs more than `room` bytes or the device is full.
  Block* grow(Heap& heap, size_t size, Stream& stream, size_t room) REQUIRES(growth_lock)
      EXCLUDES(block_lock);

  // Gives back the handles under free blocks that are finished with, and then empty segments.
  void release_idle() REQUIRES(growth_lock) EXCLUDES(block_lock);

  // In handles that a failed driver call left at no usable address.
  size_t stranded_bytes() const REQUIRES(growth_lock);

 private:
  struct Piece {
    Address address;
    Physical memory;
    Segment* segment;
  };
  struct Top {
    Segment* segment = nullptr;
    Address address = 0;  // where its last hole starts
  };

  // The top's hole, or the free block just below it. Null if `size` bytes do not fit from there.
  static Block* start_of_room(const Top& top, size_t size) REQUIRES(block_lock);
  // Nothing if the bytes to be backed would be more than `room`.
  std::optional<Claim> claim_growth(const Top& top, Block* first, size_t size, size_t room) const
      REQUIRES(block_lock);
  Top add_segment(Heap& heap, size_t size, Stream& stream) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  bool back(Top& top, size_t size) REQUIRES(growth_lock) EXCLUDES(block_lock);
  bool vacate_if_idle(const Piece& piece) EXCLUDES(block_lock);
  void release_stranded() REQUIRES(growth_lock) EXCLUDES(block_lock);

  BlockLock& lock_;
  Mapper& mapper_;
  Gauge& reserved_;
  const size_t unit_;
  const size_t ample_;
  std::vector<Segment*> segments_ GUARDED_BY(growth_lock);
  std::map<std::pair<const Heap*, const Stream*>, Top> tops_ GUARDED_BY(growth_lock);
  std::map<Address, Piece> pieces_ GUARDED_BY(growth_lock);
  std::vector<Piece> stranded_ GUARDED_BY(growth_lock);
};

}  // namespace tessalloc
