// Segments that come and go as a whole, in the common heaps and in private pools alike.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "blocks/heap.h"
#include "mapping/holdings.h"
#include "streams/pending_work.h"

namespace tessalloc {

constexpr size_t kPlainUnit = 2 * kMiB;

// The sizes of plain segment worth trying for a block, best first.
std::vector<size_t> plain_segment_sizes(size_t block_size);

// The plain and borrowed segments of a heap that are free throughout and finished with.
std::vector<Span> idle_whole_segments(const Heap& heap) REQUIRES(block_lock);

// Adds a segment that is backed throughout, and takes its first `size` bytes for the stream.
Block* add_whole_segment(Heap& heap, const Segment& segment, size_t size, Stream& stream)
    REQUIRES(block_lock);

// Removing an idle one takes these two steps, since its memory is freed between them.
Claim begin_removal(const Span& whole) REQUIRES(block_lock);
void finish_removal(const Claim& claim) REQUIRES(block_lock);

// Takes plain segments from cuMemAlloc or from a private pool's source, and gives them back.
class PlainSource {
 public:
  PlainSource(BlockLock& lock, Driver& driver, Holdings& holdings, PendingWork& work,
              Tallies& tallies)
      : lock_(lock), driver_(driver), holdings_(holdings), work_(work), tallies_(tallies) {}

  // A copy for a private pool. With a null `custom` it still uses cuMemAlloc.
  PlainSource for_pool(Gauge& pool_share, const tessalloc_source* custom) const;

  // Nothing if there is no such memory.
  std::optional<Segment> allocate(size_t size, SizeRange range) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // Frees the segment that `begin_removal` has claimed, and removes it. If that throws, it stays.
  void free(const Claim& claim, const Stream* caller) REQUIRES(growth_lock) EXCLUDES(block_lock);
  // Frees the heap's plain segments whatever they hold, for a destructor.
  void free_all(const Heap& heap);

 private:
  void free_memory(Address base);

  BlockLock& lock_;
  Driver& driver_;
  Holdings& holdings_;
  PendingWork& work_;
  Tallies& tallies_;
  Gauge* pool_share_ = nullptr;
  std::optional<tessalloc_source> custom_;
};

}  // namespace tessalloc
