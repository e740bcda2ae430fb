#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/steps.h"
#include "training/verdict.h"

namespace tessalloc {

struct Situation {
  tessalloc_situation figures;
  std::vector<tessalloc_live_block> blocks;
};

// Counts each refused request, and explains it.
class Refusals {
 public:
  Refusals(int device, DeviceLocks& locks, const Captures& captures, Journal& journal,
           Ledger& ledger, Holdings& holdings, Tallies& tallies, CommonMemory& memory,
           PoolSet& pools, JobSteps& steps, size_t headroom_of_spill)
      : device_(device),
        locks_(locks),
        captures_(captures),
        journal_(journal),
        ledger_(ledger),
        holdings_(holdings),
        tallies_(tallies),
        memory_(memory),
        pools_(pools),
        steps_(steps),
        headroom_of_spill_(headroom_of_spill) {}

  // `cause` may be empty. A request that is not `common` is a pool's, or too large for any memory.
  [[noreturn]] void throw_out_of_memory(size_t bytes, const std::string& cause, bool common = false)
      EXCLUDES(growth_lock, block_lock);

  // These four are for tessalloc/origins.h. The first may give null.
  std::shared_ptr<const Situation> at_latest() EXCLUDES(block_lock);
  std::shared_ptr<const Situation> now() EXCLUDES(growth_lock, block_lock);
  std::string text(uint64_t number) EXCLUDES(block_lock);
  void remark(const std::string& text) EXCLUDES(block_lock);

  tessalloc_verdict latest_verdict() const REQUIRES(block_lock) { return verdict_; }

 private:
  Refusal gather_facts(size_t bytes, size_t available) REQUIRES(growth_lock) EXCLUDES(block_lock);
  Explanation judge(const Refusal& refusal, size_t bytes) EXCLUDES(block_lock);
  std::shared_ptr<Situation> situation(const Refusal& refusal) REQUIRES(block_lock);
  size_t allocated_bytes() EXCLUDES(block_lock);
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
  const size_t headroom_of_spill_;
  tessalloc_verdict verdict_ GUARDED_BY(block_lock) = TESSALLOC_NO_VERDICT;
  std::shared_ptr<const Situation> latest_ GUARDED_BY(block_lock);
};

}  // namespace tessalloc
