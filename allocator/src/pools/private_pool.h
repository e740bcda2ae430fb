// Note [Private pools]
// A graph holds addresses, and uses them whenever it is replayed, on any stream. So a pool's memory
// is never lent or unmapped while the pool has a user, a free block serves only the stream that
// freed it, and nothing of a graph's goes back until the device has ended all the work that it had
// when the last user left. A pool takes its memory from the device. Only during a capture, when
// idle pages cannot be given back to make room, does it borrow blocks of the device's own heaps.
#pragma once

#include <array>
#include <optional>

#include "backing/device_state.h"
#include "pools/mapped_ranges.h"
#include "tessalloc/pools.h"

namespace tessalloc {

// See Note [Two locks].
class PrivatePool {
 public:
  // `addresses` is how many a mapped segment should have; with 0 all segments are plain.
  PrivatePool(DeviceState& state, tessalloc_pool id, const tessalloc_source* source,
              size_t addresses);
  ~PrivatePool();
  PrivatePool(const PrivatePool&) = delete;
  PrivatePool& operator=(const PrivatePool&) = delete;

  // These run inside the lock.
  tessalloc_pool id() const { return heaps_[0].pool(); }
  std::array<Heap, 2>& heaps() { return heaps_; }
  Gauge& reserved() { return reserved_; }
  bool has(tessalloc_pool_option option) const { return options_ & option; }
  void set(tessalloc_pool_option option, bool on);
  Block* take(size_t size, Stream& stream);

  // These run outside it.
  Block* grow(size_t size, Stream& stream, size_t limit, size_t keep_free);
  bool can_borrow() const { return !is_plain(); }
  Block* add_borrowed(Block* loan, size_t size, Stream& stream);
  void release_idle();
  MappedRanges& mapped() { return mapped_; }

  // Guarded by the lock.
  int64_t users = 0;
  int64_t openings = 0;
  bool in_graph = false;  // whether a capture has ever used it
  Mark last_use;          // taken when its last user left

 private:
  bool is_plain() const;
  Block* add_plain_segment(size_t segment_size, size_t size, Stream& stream);
  void free_plain(Address base);
  void release_backed_segment(std::unique_lock<SpinLock>& lock, const Span& whole);

  DeviceState& state_;
  std::optional<tessalloc_source> source_;
  unsigned options_ = 0;  // written inside both locks
  bool can_map_;
  Gauge reserved_;
  std::array<Heap, 2> heaps_;
  MappedRanges mapped_;
};

}  // namespace tessalloc
