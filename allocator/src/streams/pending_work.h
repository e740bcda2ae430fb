// Note [Waits]
// A stream may be waiting for another rank, which in turn waits for this thread to go on. So the
// host waits for the device only where a request would otherwise be refused, or where PyTorch's
// allocator waits too. It is the host that waits, and not the requesting stream, because a program
// may synchronise its own stream, allocate, and pass the block to a library with another stream.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "os/background_call.h"
#include "streams/impatience.h"
#include "streams/stream_set.h"
#include "support/tallies.h"

namespace tessalloc {

// Asks about the work that one device has yet to do, and waits for it. Each function takes the
// block lock, but is outside it while the driver may block. `caller` is null, or a stream that is
// known to exist.
class PendingWork {
 public:
  // `patience` is the time limit of Note [Impatience], in seconds. It may be infinite.
  PendingWork(BlockLock& lock, StreamSet& streams, Tallies& tallies, double patience)
      : lock_(lock),
        streams_(streams),
        gpu_(streams.home()),
        tallies_(tallies),
        patience_(patience) {}

  const Captures& captures() const { return gpu_.captures; }

  // See Note [What a capture rules out].
  bool may_unmap(const Stream* caller = nullptr) EXCLUDES(block_lock);
  bool may_fence(const Stream* caller = nullptr) EXCLUDES(block_lock) {
    return !gpu_.captures.may_hide() && may_unmap(caller);
  }

  // An estimate from the first streams that were seen.
  bool is_any_stream_busy(const Stream* caller) EXCLUDES(block_lock);
  // Whether the device has no work at all. It is false with a driver that cannot tell.
  bool is_idle() EXCLUDES(block_lock);

  // Counts a driver call that may block on pending work, before it is made.
  void count_blocking_call(const Stream* caller) EXCLUDES(block_lock);

  // Whether an impatient wait has given up on work that has still not ended.
  bool is_stuck() EXCLUDES(block_lock);
  // Waits for the event, or with null for its whole device. False if it gave up. `by` makes the
  // wait, in place of the one that `is_stuck` tells of.
  bool synchronize(Driver& driver, EventHandle event, BackgroundCall* by = nullptr)
      EXCLUDES(block_lock);

  // See Note [Waits] for who may call the next three. The first returns false if it gave up.
  bool wait_for(const Progress::Awaited& fence) EXCLUDES(block_lock);
  // Waits for all ticks of these so far: by a fence, or else by synchronising their device. Where a
  // capture may be under way, ticks without a fence stay unfinished.
  void wait_for(const std::vector<Progress*>& all, const Stream* caller) EXCLUDES(block_lock);
  // Waits for all the work that the device has now. False if a capture rules that out, or if it
  // gave up.
  bool drain() EXCLUDES(block_lock);

 private:
  std::vector<const Stream*> existing(const Stream* caller, size_t most) EXCLUDES(block_lock);
  void catch_up_with(Progress& progress, const Stream* caller) EXCLUDES(block_lock);

  BlockLock& lock_;
  StreamSet& streams_;
  Gpu& gpu_;
  Tallies& tallies_;
  const double patience_;
  BackgroundCall impatient_wait_;
  Mark given_up_at_ GUARDED_BY(block_lock);
};

}  // namespace tessalloc
