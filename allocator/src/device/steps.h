#pragma once

#include <string>

#include "device/postponed_release.h"
#include "offload/offloader.h"
#include "support/warning.h"
#include "training/demand.h"
#include "training/timeline.h"

namespace tessalloc {

// Follows the job's steps, epochs and phases on one device, and acts where one of them ends.
class JobSteps {
 public:
  JobSteps(BlockLock& lock, Journal& journal, Ledger& ledger, Holdings& holdings, PoolSet& pools,
           PostponedRelease& postponed, const DeviceWarnings& warnings, const HostBudgets& budgets,
           Offloader& offloader, bool releases)
      : lock_(lock),
        journal_(journal),
        ledger_(ledger),
        holdings_(holdings),
        pools_(pools),
        postponed_(postponed),
        warnings_(warnings),
        budgets_(budgets),
        offloader_(offloader),
        demand_(releases, /*claims=*/true),
        capacity_(holdings.device_bytes()) {}

  // Returns the bytes that are still spilled.
  size_t end_step(double epoch_fraction) EXCLUDES(growth_lock, block_lock);
  void end_epoch() EXCLUDES(growth_lock, block_lock);
  void set_phase(const std::string& name) EXCLUDES(block_lock);

  void give_up_claim() EXCLUDES(block_lock);

  // An interpreter's adapter adds its own findings to a warning of growth. After the second of
  // these, the warning may come again.
  std::string take_warning() EXCLUDES(block_lock);
  void withdraw_warning() EXCLUDES(block_lock);

  // These two are for the thread of Note [Release clock]. The second gives back what is due, and
  // returns whether some had to be put off.
  void look() EXCLUDES(growth_lock, block_lock);
  bool release_beside_job() EXCLUDES(growth_lock, block_lock);

  const Timeline& timeline() const REQUIRES(block_lock) { return timeline_; }
  void note_refusal() REQUIRES(block_lock) { timeline_.note_refusal(); }
  // The least that the context, other libraries and other processes have been seen to hold.
  size_t fewest_others() const REQUIRES(block_lock) { return fewest_others_; }

 private:
  bool is_left_to_clock() EXCLUDES(block_lock);
  void warn_of_growth(const std::string& text) EXCLUDES(block_lock);
  bool is_time_to_look_around() EXCLUDES(block_lock);
  void look_around() EXCLUDES(block_lock);
  StepEnd measure_step(double epoch_fraction) REQUIRES(block_lock);

  BlockLock& lock_;
  Journal& journal_;
  Ledger& ledger_ GUARDED_BY(block_lock);
  Holdings& holdings_;
  PoolSet& pools_;
  PostponedRelease& postponed_;
  const DeviceWarnings& warnings_;
  const HostBudgets& budgets_;
  Offloader& offloader_;
  Timeline timeline_ GUARDED_BY(block_lock);
  std::string unsaid_warning_ GUARDED_BY(block_lock);
  Demand demand_ GUARDED_BY(block_lock);
  size_t capacity_ GUARDED_BY(block_lock);  // that others and the limit left us, when last seen
  size_t fewest_others_ GUARDED_BY(block_lock) = SIZE_MAX;
};

}  // namespace tessalloc
