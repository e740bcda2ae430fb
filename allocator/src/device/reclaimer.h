#pragma once

#include "device/backing.h"

namespace tessalloc {

// Makes freed blocks reusable once the work on them has ended. It gives no common memory back to
// the device. `caller` is null, or a stream that is known to exist.
class Reclaimer {
 public:
  Reclaimer(Blocks& blocks, Backing& backing) : blocks_(blocks), backing_(backing) {}

  // These two wait for nothing. The second also gives back the memory of abandoned pools.
  void gather(const Stream* caller, bool urgent) EXCLUDES(block_lock);
  void gather_and_release_pools(const Stream* caller) REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Whether cuMemFree may be called, which waits for the whole device with no time limit.
  bool may_free_plain(const Stream* caller) EXCLUDES(block_lock);

  // The rest wait; see Note [Waits] for who may call them.

  // For the oldest fence that memory is waiting for. False if there is none, or if it gave up.
  bool wait_for_oldest_fence() EXCLUDES(block_lock);
  // For all that is freed, and for destroyed graphs. While a capture may be under way, it reaches
  // only what was fenced before.
  void wait_for_all_marks(const Stream* caller) EXCLUDES(block_lock);
  // For the same, and makes that memory reusable.
  void wait_and_gather(const Stream* caller) REQUIRES(growth_lock) EXCLUDES(block_lock);

 private:
  std::optional<Progress::Awaited> oldest_fence() EXCLUDES(block_lock);
  std::vector<Progress*> unfinished(const Stream* caller) EXCLUDES(block_lock);

  Blocks& blocks_;
  Backing& backing_;
};

}  // namespace tessalloc
