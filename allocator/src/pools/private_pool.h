// Note [Private pools]
// A graph holds addresses, and uses them whenever it is replayed, on any stream. So a pool's memory
// is never lent or unmapped while the pool has a user, a free block serves only the stream that
// freed it, and nothing of a graph's goes back until the device has ended all the work that it had
// when the last user left. A pool takes its memory from the device. Only during a capture, when
// idle pages cannot be given back to make room, does it borrow blocks of the common heaps.
//
// There is one exception, for a request of the pool itself that would otherwise be refused: idle
// memory that no capture can have seen goes back to make room. That request could have been given
// any of it, so the pool's owner cannot have unmapped it, as vLLM does once it has left the pool.
// A pool also serves to keep memory back from other requests. So one that would be refused gets
// only the surplus: idle plain segments beyond the most that the pool has had in use, which it
// would not hold if it could expand. Nothing that came from a source is surplus.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <optional>

#include "plain/whole_segments.h"
#include "pools/pool_ranges.h"
#include "tessalloc/pools.h"

namespace tessalloc {

// Where a device's private pools get their memory.
struct PoolSupplies {
  BlockLock& lock;
  Journal& journal;
  Holdings& holdings;
  Mapper& mapper;
  const PlainSource& plain;
  size_t granularity;  // 0 if all segments are plain
};

// The memory of one CUDA graph pool or MemPool.
class PrivatePool {
 public:
  // `addresses` is how many a mapped segment should have.
  PrivatePool(const PoolSupplies& supplies, tessalloc_pool id, const tessalloc_source* source,
              size_t addresses);
  ~PrivatePool();
  PrivatePool(const PrivatePool&) = delete;
  PrivatePool& operator=(const PrivatePool&) = delete;

  tessalloc_pool id() const { return heaps_[0].pool(); }
  bool has(tessalloc_pool_option option) const { return options_ & option; }
  void set(tessalloc_pool_option option, bool on) REQUIRES(growth_lock, block_lock);

  std::array<Heap, 2>& heaps() REQUIRES(block_lock) { return heaps_; }
  Gauge& reserved() REQUIRES(block_lock) { return reserved_; }
  bool is_empty() const REQUIRES(block_lock);
  Block* take(size_t size, Stream& stream) REQUIRES(block_lock);

  Block* grow(size_t size, Stream& stream, size_t limit, size_t keep_free) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // As `grow`, after giving back idle memory. See Note [Private pools].
  Block* regrow(size_t size, Stream& stream, size_t limit) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // Gives back one segment of the surplus. False if there is none.
  bool release_surplus(const Stream& caller) REQUIRES(growth_lock) EXCLUDES(block_lock);
  bool can_borrow() const REQUIRES(growth_lock) { return !is_plain(); }
  bool has_source() const { return source_.has_value(); }
  // As `grow` into the headroom, but only for a pool that has the choice and prefers plain memory.
  Block* grow_if_plain_first(size_t size, Stream& stream, size_t limit) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // As `grow`, by a plain segment of at most `room` bytes, whatever the driver calls free.
  Block* grow_plain(size_t size, Stream& stream, size_t room) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  Block* add_borrowed(Block* loan, size_t size, Stream& stream) EXCLUDES(block_lock);
  void release_idle() REQUIRES(growth_lock) EXCLUDES(block_lock);
  size_t stranded_bytes() const REQUIRES(growth_lock) { return ranges_.stranded_bytes(); }

  int64_t users GUARDED_BY(block_lock) = 0;
  int openings GUARDED_BY(block_lock) = 0;
  bool in_graph GUARDED_BY(block_lock) = false;  // whether a capture has ever used it
  Mark last_use GUARDED_BY(block_lock);          // taken when its last user left

 private:
  bool is_plain() const REQUIRES(growth_lock);
  bool prefers_plain() REQUIRES(growth_lock) EXCLUDES(block_lock);
  void note_use() REQUIRES(block_lock);
  std::vector<Span> idle_segments() EXCLUDES(block_lock);
  bool is_uncaptured(uint64_t ended_before, const Captures& captures) const REQUIRES(block_lock);
  std::optional<Claim> claim_largest_uncaptured(const Captures& captures, size_t at_most)
      REQUIRES(growth_lock) EXCLUDES(block_lock);
  bool release_uncaptured(size_t bytes, const Stream& caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  Claim claim_for_removal(const Span& whole) EXCLUDES(block_lock);
  void free_plain(const Claim& claim, const Stream* caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  void return_borrowed(const Span& whole) EXCLUDES(block_lock);

  BlockLock& lock_;
  Holdings& holdings_;
  Mapper& mapper_;
  const std::optional<tessalloc_source> source_;
  const bool can_map_;
  std::atomic<unsigned> options_{0};
  Gauge reserved_;
  size_t most_used_ GUARDED_BY(block_lock) = 0;  // as seen whenever it got a plain segment
  std::array<Heap, 2> heaps_;
  PlainSource plain_;
  PoolRanges ranges_;
  // How many captures had ended when the pool first grew, and when each plain segment was made.
  std::optional<uint64_t> captures_at_start_ GUARDED_BY(growth_lock);
  std::map<Address, uint64_t> captures_at_birth_ GUARDED_BY(growth_lock);
};

}  // namespace tessalloc
