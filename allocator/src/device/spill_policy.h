#pragma once

#include <functional>

#include "device/reclaimer.h"
#include "insight/insight.h"

namespace tessalloc {

// Decides which requests may spill to the host, and when spilled blocks move back. See Note
// [Spill].
class SpillPolicy {
 public:
  SpillPolicy(Blocks& blocks, Backing& backing, Insight& insight, Reclaimer& reclaimer)
      : blocks_(blocks), backing_(backing), insight_(insight), reclaimer_(reclaimer) {}

  // Warns at the start if spill is set and cannot work, before a day of training depends on it.
  void check(Driver& driver, size_t granularity) EXCLUDES(growth_lock, block_lock);

  // A taken block, or null if the request may not spill. If it may but cannot, this throws the
  // cause.
  Block* spill(Request request) REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Warns once of blocks that outlive the step which spilled them.
  void end_step() EXCLUDES(growth_lock, block_lock);

  // Waits for pending work, and moves live blocks back to the device. A write during the move would
  // be lost, and only the program knows that none can come. `is_exclusive` is its promise.
  using WorkOfDevice = std::function<PendingWork&(int)>;
  void bring_back(bool is_exclusive, const WorkOfDevice& work_of) EXCLUDES(growth_lock, block_lock);

 private:
  bool may_spill() const;
  size_t spilled_in_use() REQUIRES(growth_lock) EXCLUDES(block_lock);
  void warn_of_staying(size_t bytes, const char* reason) REQUIRES(growth_lock);
  // Why the blocks cannot move now, or null.
  const char* obstacle(const WorkOfDevice& work_of) REQUIRES(growth_lock) EXCLUDES(block_lock);

  Blocks& blocks_;
  Backing& backing_;
  Insight& insight_;
  Reclaimer& reclaimer_;
  uint64_t captures_before_spill_ GUARDED_BY(growth_lock) = 0;
  int64_t steps_since_spill_ GUARDED_BY(growth_lock) = 0;
  bool warned_of_spill_ GUARDED_BY(growth_lock) = false;
  bool warned_of_staying_ GUARDED_BY(growth_lock) = false;
};

}  // namespace tessalloc
