#pragma once

#include "device/cycle_watch.h"
#include "device/refusals.h"
#include "device/release.h"
#include "device/remap_budget.h"
#include "device/spill_policy.h"

namespace tessalloc {

// Serves a request that has missed the cache. Each of its stages costs the job more than the one
// before, and none drops the cache. docs/architecture.md lists them.
class Supplier {
 public:
  Supplier(DeviceLocks& locks, const Hooks& hooks, StreamSet& streams, PendingWork& work,
           CommonHeaps& heaps, Arenas& arenas, Ledger& ledger, Holdings& holdings,
           CommonMemory& memory, PoolSet& pools, Reclaimer& reclaimer, PostponedRelease& postponed,
           Release& release, SpillPolicy& spill, Refusals& refusals, Offloader& offloader,
           CycleWatch& cycles, const HostBudgets& budgets, const Headroom& headroom)
      : locks_(locks),
        hooks_(hooks),
        streams_(streams),
        work_(work),
        heaps_(heaps),
        arenas_(arenas),
        ledger_(ledger),
        holdings_(holdings),
        memory_(memory),
        pools_(pools),
        reclaimer_(reclaimer),
        postponed_(postponed),
        release_(release),
        spill_(spill),
        refusals_(refusals),
        offloader_(offloader),
        cycles_(cycles),
        budgets_(budgets),
        headroom_(headroom) {}

  // `pool` may be kNoPool. Throws if the request is refused.
  Address allocate(tessalloc_pool pool, size_t bytes, Stream& stream)
      EXCLUDES(growth_lock, block_lock);
  // The same without offloading, and 0 in place of a refusal. `cause` may get the reason.
  Address attempt(tessalloc_pool pool, size_t bytes, Stream& stream, Effort effort,
                  std::string& cause) EXCLUDES(growth_lock, block_lock);

 private:
  // Null if there is no memory for it.
  Block* supply(tessalloc_pool pool, size_t size, Stream& stream) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  Block* supply_past_a_shortage(tessalloc_pool pool, size_t size, Stream& stream)
      REQUIRES(growth_lock) EXCLUDES(block_lock);
  void abandon_request() REQUIRES(growth_lock) EXCLUDES(block_lock);

  size_t keep_free() const;
  Block* ask_driver_anyway(tessalloc_pool pool, size_t size, Stream& stream) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  Block* take_overflow(size_t size, Stream& stream) REQUIRES(block_lock);
  Block* spill_or_take_headroom(Request request, Request whole_slab) REQUIRES(growth_lock)
      EXCLUDES(block_lock);

  Block* supply_common(size_t size, Stream& stream) REQUIRES(growth_lock) EXCLUDES(block_lock);
  Block* supply_at_ease(Request request) REQUIRES(growth_lock) EXCLUDES(block_lock);
  Block* supply_urgently(Request request, const Request& whole_slab) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  Block* take_from_other_streams(const Request& request) REQUIRES(block_lock);
  void thin_out_streams() REQUIRES(block_lock);
  Block* cut_to_size(Block* block, size_t size) EXCLUDES(block_lock);
  size_t peak_with(const Request& request) const REQUIRES(block_lock);
  size_t allowance_for(const Request& request) REQUIRES(growth_lock, block_lock);
  bool is_scarce(const Request& request) const REQUIRES(block_lock);

  Block* supply_private(PrivatePool& pool, size_t size, Stream& stream) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  Block* take_private(PrivatePool& pool, size_t size, Stream& stream) EXCLUDES(block_lock);
  Block* borrow(PrivatePool& pool, size_t size) REQUIRES(growth_lock) EXCLUDES(block_lock);

  bool could_ever_fit(const Request& request) EXCLUDES(block_lock);
  template <class Attempt>
  Block* wait_until_served(const Request& request, Attempt&& attempt) REQUIRES(growth_lock)
      EXCLUDES(block_lock);

  DeviceLocks& locks_;
  const Hooks& hooks_;
  StreamSet& streams_;
  PendingWork& work_;
  CommonHeaps& heaps_ GUARDED_BY(block_lock);
  Arenas& arenas_ GUARDED_BY(block_lock);
  Ledger& ledger_ GUARDED_BY(block_lock);
  Holdings& holdings_;
  CommonMemory& memory_;
  PoolSet& pools_;
  Reclaimer& reclaimer_;
  PostponedRelease& postponed_;
  Release& release_;
  SpillPolicy& spill_;
  Refusals& refusals_;
  Offloader& offloader_;
  CycleWatch& cycles_;
  const HostBudgets& budgets_;
  const Headroom& headroom_;
  Effort effort_ GUARDED_BY(growth_lock) = Effort::kSpilling;  // of the request in hand
  RemapBudget remap_budget_ GUARDED_BY(growth_lock);
};

}  // namespace tessalloc
