#pragma once

#include <algorithm>
#include <utility>

#include "backing/device_state.h"
#include "blocks/arenas.h"
#include "blocks/deferred_frees.h"
#include "support/address_map.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

inline const Segment& segment_of(const Block& block) {
  return *(block.slab ? block.slab->memory : &block)->segment;
}

// The blocks that users hold, from when they are handed out until they are back in their heaps.
// All of it runs inside the device's lock.
class Ledger {
 public:
  explicit Ledger(DeviceState& state) : state_(state), arenas(state.heaps[kSmallHeap]) {}

  // `live.reserve_one()` comes first.
  Address hand_out(Block* block, size_t bytes) {
    block->requested = bytes;
    live.insert(block->address, block);
    const size_t size = block->size;
    const Pool pool = pool_for(size);
    allocated_blocks_.add(pool, 1);
    allocated_bytes_.add(pool, size);
    active_blocks_.add(pool, 1);
    active_bytes_.add(pool, size);
    requested_bytes_.add(pool, bytes);
    recent_peak_ = std::max(recent_peak_, common_bytes());
    if (Recorder* recorder = state_.journal.recorder.get()) {
      block->number = recorder->write_allocation(bytes, block->mark.stream->index());
    }
    if (state_.journal.observed()) report(TESSALLOC_ALLOCATED, *block);
    return block->address;
  }

  // For a block that may be a private pool's.
  Address hand_out_any(Block* block, size_t bytes) {
    live.reserve_one();
    if (segment_of(*block).heap >= kHeaps) private_bytes_ += block->size;
    return hand_out(block, bytes);
  }

  // The live block at the address, which is live no more, or null.
  Block* take_back(Address address) {
    Block* block = live.extract(address);
    if (!block) return nullptr;
    const Pool pool = pool_for(block->size);
    allocated_blocks_.remove(pool, 1);
    allocated_bytes_.remove(pool, block->size);
    block->mark = block->mark.stream->mark();
    state_.journal.record(Recorder::kFree, block->number);
    if (state_.journal.observed()) report(TESSALLOC_FREE_REQUESTED, *block);
    return block;
  }

  // Lets a block that was taken back be reused, at once or when its other users have finished.
  void let_go(Block* block) { block->uses ? deferred.enqueue(block) : recycle(block); }

  void recycle(Block* block) {
    const Pool pool = pool_for(block->size);
    active_blocks_.remove(pool, 1);
    active_bytes_.remove(pool, block->size);
    requested_bytes_.remove(pool, block->requested);
    if (state_.journal.observed()) report(TESSALLOC_FREE_COMPLETED, *block);
    if (block->slab) return arenas.give(block);
    const Segment& segment = *block->segment;
    if (segment.heap == kLoanHeap) idle_loan_size = block->size;
    if (segment.heap >= kHeaps) private_bytes_ -= block->size;
    segment.owner->give(block);
  }

  // Asks at most `streams` of those that blocks are waiting for. The next call asks the next ones.
  void recycle_finished(size_t streams = 32) {
    while (Block* block = deferred.pop_finished(streams)) recycle(block);
  }

  // The peak of common bytes that the cache may grow for. The user's resets do not steer the
  // policy.
  size_t provided_peak() const { return std::max(provided_peak_, recent_peak_); }
  void provide_for(size_t peak) {
    step_peak_ = std::max(step_peak_, std::exchange(recent_peak_, common_bytes()));
    provided_peak_ = peak;
  }
  size_t take_step_peak() {
    provide_for(provided_peak());
    return std::exchange(step_peak_, 0);
  }

  size_t allocated_blocks() const { return allocated_blocks_.current(); }
  size_t allocated_bytes() const { return allocated_bytes_.current(); }
  size_t active_bytes() const { return active_bytes_.current(); }
  // Active outside private pools.
  size_t common_bytes() const { return active_bytes_.current() - private_bytes_; }

  tessalloc_stats stats() const;

  template <class Action>
  void for_each_gauge(Action&& action) {
    for (Gauge* gauge :
         {&allocated_blocks_, &allocated_bytes_, &active_blocks_, &active_bytes_, &requested_bytes_,
          &state_.reserved_handles, &state_.reserved_bytes, &state_.spilled_bytes}) {
      action(*gauge);
    }
  }

 private:
  void report(tessalloc_action action, const Block& block) const;

  DeviceState& state_;
  Gauge allocated_blocks_, allocated_bytes_, active_blocks_, active_bytes_, requested_bytes_;
  size_t private_bytes_ = 0;
  size_t recent_peak_ = 0;  // counts towards both of the next two
  size_t provided_peak_ = 0;
  size_t step_peak_ = 0;

 public:
  AddressMap<Block> live;
  Arenas arenas;
  DeferredFrees deferred;
  size_t idle_loan_size = 0;  // of the latest loan that was freed and not yet repaid
};

}  // namespace tessalloc
