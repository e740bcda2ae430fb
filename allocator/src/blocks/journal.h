// Note [Observers]
// Other threads spin while one has the block lock. So inside it the allocator only notes an event,
// or picks a block whose stack is wanted. The same thread tells the observer as it leaves the lock,
// and only then are Python's frames read and the trace written. The block is not yet the program's,
// and the event is in the file before the call returns.
#pragma once

#include "blocks/block.h"
#include "blocks/events.h"
#include "blocks/hooks.h"
#include "blocks/sampler.h"

namespace tessalloc {

// Notes one device's changes for its observer, and passes them on to the adapter's `observe` hook.
class Journal {
 public:
  Journal(int device, BlockLock& lock, const Hooks& hooks, size_t device_bytes)
      : lock_(lock), hooks_(hooks), device_(device), sampler_(device_bytes) {}

  // Only before the first request. `events` is null unless the observer wants them.
  void set_observer(Observer& observer, EventRing* events) REQUIRES(block_lock) {
    observer_ = &observer;
    events_ = events;
  }

  bool observed() const { return hooks_.observing() != nullptr; }

  [[gnu::noinline]] void report(tessalloc_action action, Address address, size_t bytes,
                                const Stream* stream, tessalloc_pool pool) const
      REQUIRES(block_lock) {
    const tessalloc_hooks* hooks = hooks_.observing();
    if (!hooks) return;
    const Inside inside;
    const tessalloc_change change{action,
                                  device_,
                                  reinterpret_cast<void*>(address),
                                  bytes,
                                  stream ? stream->handle() : nullptr,
                                  pool};
    hooks->observe(hooks->context, &change);
  }

  void note(Event::Kind kind, uint64_t number = 0, uint64_t tag = 0) REQUIRES(block_lock) {
    if (!events_) return;
    events_->push({kind, number, tag});
    lock_.tell_on_leaving(*observer_);
  }

  // `live` includes the block.
  void note_allocation(Block& block, size_t live) REQUIRES(block_lock) {
    note(Event::kAllocate, block.requested, block.mark.stream->index());
    block.number = allocations_++;
    if (!hooks_.interpreter()) return;
    block.birth = {0, static_cast<uint32_t>(steps_)};
    if (const auto flags = sampler_.choose(block.size, live, events_ != nullptr)) {
      block.birth.level = static_cast<uint32_t>(live >> Birth::kLevelShift);
      block.birth.flags = *flags;
      lock_.tell_on_leaving(*observer_, &block);
    }
  }

  void note_step(size_t live) REQUIRES(block_lock) {
    ++steps_;
    sampler_.end_step(live);
    note(Event::kStep);
  }

  uint64_t allocations() const REQUIRES(block_lock) { return allocations_; }
  uint64_t steps() const REQUIRES(block_lock) { return steps_; }
  size_t sample_bytes() const REQUIRES(block_lock) { return sampler_.sample_bytes(); }
  int64_t next_serial() REQUIRES(block_lock) { return serials_++; }

 private:
  BlockLock& lock_;
  const Hooks& hooks_;
  int device_;
  Observer* observer_ GUARDED_BY(block_lock) = nullptr;
  EventRing* events_ GUARDED_BY(block_lock) = nullptr;
  Sampler sampler_ GUARDED_BY(block_lock);
  uint64_t allocations_ GUARDED_BY(block_lock) = 0, steps_ GUARDED_BY(block_lock) = 0;
  int64_t serials_ GUARDED_BY(block_lock) = 0;
};

}  // namespace tessalloc
