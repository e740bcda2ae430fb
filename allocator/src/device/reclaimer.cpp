#include "device/reclaimer.h"

namespace tessalloc {

void Reclaimer::gather(const Stream* caller, bool urgent) {
  const BlockGuard guard(blocks_.locks.blocks);
  backing_.foreign.release_ended();
  blocks_.streams.refresh(caller, urgent);
  for (Block* block : backing_.pools.take_unheld()) blocks_.ledger.let_go(block);
  blocks_.ledger.recycle_finished(SIZE_MAX);
  blocks_.arenas.dissolve_empty_slabs();
}

void Reclaimer::gather_and_release_pools(const Stream* caller) {
  gather(caller, true);
  if (backing_.pools.any_abandoned_memory() ? may_free_plain(caller)
                                            : blocks_.work.may_unmap(caller)) {
    backing_.pools.release_abandoned();
  }
}

bool Reclaimer::may_free_plain(const Stream* caller) {
  return blocks_.work.may_unmap(caller) && (!Impatience::now() || blocks_.work.drain());
}

std::optional<Progress::Awaited> Reclaimer::oldest_fence() {
  const BlockGuard guard(blocks_.locks.blocks);
  const auto fence = blocks_.streams.clock().oldest_fence();
  const auto recorded = blocks_.ledger.deferred().oldest_fence();
  return recorded && (!fence || recorded->freed <= fence->tick) ? recorded->fence : fence;
}

bool Reclaimer::wait_for_oldest_fence() {
  const auto fence = oldest_fence();
  return fence && blocks_.work.wait_for(*fence);
}

std::vector<Progress*> Reclaimer::unfinished(const Stream* caller) {
  const BlockGuard guard(blocks_.locks.blocks);
  blocks_.streams.refresh(caller, true);
  blocks_.ledger.recycle_finished(SIZE_MAX);
  std::vector<Progress*> found = blocks_.ledger.deferred().unfinished();
  if (!blocks_.streams.clock().all_finished()) found.push_back(&blocks_.streams.clock());
  return found;
}

void Reclaimer::wait_for_all_marks(const Stream* caller) {
  blocks_.work.wait_for(unfinished(caller), caller);
}

void Reclaimer::wait_and_gather(const Stream* caller) {
  wait_for_all_marks(caller);
  gather(caller, true);
  // A graph's end may have let blocks go that other streams used in its capture.
  wait_for_all_marks(caller);
  gather_and_release_pools(caller);
}

}  // namespace tessalloc
