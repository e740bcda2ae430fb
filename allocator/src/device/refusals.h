#pragma once

#include <string>

#include "device/steps.h"
#include "training/verdict.h"

namespace tessalloc {

// Counts each refused request, and explains it.
class Refusals {
 public:
  Refusals(int device, DeviceLocks& locks, const Captures& captures, Journal& journal,
           Ledger& ledger, Holdings& holdings, Tallies& tallies, CommonMemory& memory,
           PoolSet& pools, JobSteps& steps)
      : device_(device),
        locks_(locks),
        captures_(captures),
        journal_(journal),
        ledger_(ledger),
        holdings_(holdings),
        tallies_(tallies),
        memory_(memory),
        pools_(pools),
        steps_(steps) {}

  // `cause` may be empty.
  [[noreturn]] void throw_out_of_memory(size_t bytes, const std::string& cause)
      EXCLUDES(growth_lock, block_lock);

  tessalloc_verdict latest_verdict() const REQUIRES(block_lock) { return verdict_; }

 private:
  Refusal gather_facts(size_t bytes, size_t available) REQUIRES(growth_lock) EXCLUDES(block_lock);
  Explanation judge(const Refusal& refusal, size_t bytes) EXCLUDES(block_lock);
  std::string describe(const Refusal& refusal, size_t bytes, size_t available) EXCLUDES(block_lock);

  const int device_;
  DeviceLocks& locks_;
  const Captures& captures_;
  Journal& journal_;
  Ledger& ledger_ GUARDED_BY(block_lock);
  Holdings& holdings_;
  Tallies& tallies_;
  CommonMemory& memory_;
  PoolSet& pools_;
  JobSteps& steps_;
  tessalloc_verdict verdict_ GUARDED_BY(block_lock) = TESSALLOC_NO_VERDICT;
};

}  // namespace tessalloc
