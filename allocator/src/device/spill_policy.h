#pragma once

#include <functional>
#include <string>

#include "device/steps.h"

namespace tessalloc {

struct ReturnTerms {
  // Whether no other thread can give any device work until the move is over.
  std::function<bool()> is_exclusive;
  // Whether to wait for pending work, rather than leave the blocks for another time.
  bool may_wait;
  std::function<PendingWork&(int)> work_of_device;
};

// Decides which requests may spill to the host, and when spilled blocks move back. See Note
// [Spill].
class SpillPolicy {
 public:
  SpillPolicy(DeviceLocks& locks, const Hooks& hooks, PendingWork& work, Holdings& holdings,
              Tallies& tallies, Mapper& mapper, CommonMemory& memory, Reclaimer& reclaimer,
              JobSteps& steps, const DeviceWarnings& warnings, const HostBudgets& budgets,
              size_t headroom)
      : locks_(locks),
        hooks_(hooks),
        work_(work),
        holdings_(holdings),
        tallies_(tallies),
        mapper_(mapper),
        memory_(memory),
        reclaimer_(reclaimer),
        steps_(steps),
        warnings_(warnings),
        budgets_(budgets),
        headroom_(headroom) {}

  // Warns at the start if spill is set and cannot work, before a day of training depends on it.
  void check(Driver& driver, size_t granularity) EXCLUDES(growth_lock, block_lock);

  // A taken block, or null if the request may not spill. If it may but cannot, this throws the
  // cause.
  Block* spill(Request request) REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Moves live blocks back to the device. A write during the move would be lost, so they stay
  // wherever it is not certain that none can come.
  void bring_back(const ReturnTerms& terms) EXCLUDES(growth_lock, block_lock);

 private:
  bool may_spill() const;
  std::string position() EXCLUDES(block_lock);
  // Why the blocks cannot move now, or null.
  const char* obstacle(const ReturnTerms& terms) REQUIRES(growth_lock) EXCLUDES(block_lock);

  DeviceLocks& locks_;
  const Hooks& hooks_;
  PendingWork& work_;
  Holdings& holdings_;
  Tallies& tallies_;
  Mapper& mapper_;
  CommonMemory& memory_;
  Reclaimer& reclaimer_;
  JobSteps& steps_;
  const DeviceWarnings& warnings_;
  const HostBudgets& budgets_;
  const size_t headroom_;
  uint64_t captures_before_spill_ GUARDED_BY(growth_lock) = 0;
  bool warned_of_spill_ GUARDED_BY(growth_lock) = false;
  bool warned_of_staying_ GUARDED_BY(growth_lock) = false;
};

}  // namespace tessalloc
