#pragma once

#include "device/supplier.h"
#include "sharing/exports.h"

namespace tessalloc {

// Allocations and frees. The cached path takes one spin lock, and makes no driver call and no
// malloc.
class Requests {
 public:
  Requests(DeviceLocks& locks, StreamSet& streams, CommonHeaps& heaps, Arenas& arenas,
           Ledger& ledger, Holdings& holdings, CommonMemory& memory, PoolSet& pools,
           Exports& exports, Reclaimer& reclaimer, PostponedRelease& postponed, Refusals& refusals,
           Supplier& supplier, ForeignCaptures& foreign)
      : locks_(locks),
        streams_(streams),
        heaps_(heaps),
        arenas_(arenas),
        ledger_(ledger),
        holdings_(holdings),
        memory_(memory),
        pools_(pools),
        exports_(exports),
        reclaimer_(reclaimer),
        postponed_(postponed),
        refusals_(refusals),
        supplier_(supplier),
        foreign_(foreign) {}

  // `bytes` is not zero in any of these.
  Address allocate(size_t bytes, tessalloc_stream stream) EXCLUDES(growth_lock, block_lock);
  Address allocate_in_pool(tessalloc_pool pool, size_t bytes, tessalloc_stream stream)
      EXCLUDES(growth_lock, block_lock);
  // `pool` may be kNoPool.
  Address allocate_at(tessalloc_pool pool, Address address, size_t bytes, tessalloc_stream stream)
      EXCLUDES(growth_lock, block_lock);

  // These two return false if no live block starts at the address.
  bool deallocate(Address address) EXCLUDES(growth_lock, block_lock);
  bool record_stream(Address address, Gpu& streams_gpu, tessalloc_stream stream)
      EXCLUDES(block_lock);

 private:
  Block* take_cached(size_t size, Stream& stream) REQUIRES(block_lock);
  Block* renew_or_repay_loans(size_t size, Stream& stream) REQUIRES(block_lock);
  void repay_loans() REQUIRES(growth_lock, block_lock);
  Block* take_at(tessalloc_pool pool, Address address, size_t size, Stream& stream)
      REQUIRES(growth_lock, block_lock);
  // Returns whether the headroom is due.
  bool let_go(Block* block, tessalloc_pool foreign) REQUIRES(block_lock);
  // The pool of another library's capture that may use the block, or kNoPool.
  tessalloc_pool foreign_pool_using(Address address) EXCLUDES(growth_lock, block_lock);

  DeviceLocks& locks_;
  StreamSet& streams_;
  CommonHeaps& heaps_ GUARDED_BY(block_lock);
  Arenas& arenas_ GUARDED_BY(block_lock);
  Ledger& ledger_ GUARDED_BY(block_lock);
  Holdings& holdings_;
  CommonMemory& memory_;
  PoolSet& pools_;
  Exports& exports_;
  Reclaimer& reclaimer_;
  PostponedRelease& postponed_;
  Refusals& refusals_;
  Supplier& supplier_;
  ForeignCaptures& foreign_;
};

}  // namespace tessalloc
