#pragma once

#include <optional>
#include <vector>

#include "device/refusals.h"
#include "tessalloc/inspect.h"

namespace tessalloc {

struct SegmentView {
  tessalloc_segment_info info;
  std::vector<tessalloc_block_info> blocks;
};

// Describes what one device holds, and keeps its statistics.
class Inspector {
 public:
  Inspector(int device, DeviceLocks& locks, CommonHeaps& heaps, Ledger& ledger, Holdings& holdings,
            Tallies& tallies, CommonMemory& memory, PoolSet& pools, const JobSteps& steps,
            const Refusals& refusals)
      : device_(device),
        locks_(locks),
        heaps_(heaps),
        ledger_(ledger),
        holdings_(holdings),
        tallies_(tallies),
        memory_(memory),
        pools_(pools),
        steps_(steps),
        refusals_(refusals) {}

  // `only` may be kNoPool, for all.
  std::vector<SegmentView> snapshot(tessalloc_pool only) EXCLUDES(growth_lock, block_lock);
  std::optional<tessalloc_location> locate(Address address) EXCLUDES(block_lock);
  std::vector<tessalloc_pool_info> list_pools() EXCLUDES(block_lock);
  size_t largest_available() EXCLUDES(growth_lock, block_lock);

  tessalloc_stats stats() EXCLUDES(block_lock);
  tessalloc_lifetime lifetime() EXCLUDES(block_lock);
  void reset_peaks() EXCLUDES(block_lock);
  void reset_totals() EXCLUDES(block_lock);

 private:
  std::vector<tessalloc_block_info> active_blocks(tessalloc_pool only) REQUIRES(block_lock);
  std::vector<Gauge*> gauges() REQUIRES(block_lock);

  const int device_;
  DeviceLocks& locks_;
  CommonHeaps& heaps_ GUARDED_BY(block_lock);
  Ledger& ledger_ GUARDED_BY(block_lock);
  Holdings& holdings_;
  Tallies& tallies_;
  CommonMemory& memory_;
  PoolSet& pools_;
  const JobSteps& steps_;
  const Refusals& refusals_;
};

}  // namespace tessalloc
