#include "device/reclaimer.h"

namespace tessalloc {

void Reclaimer::gather(const Stream* caller, bool urgent) {
  const BlockGuard guard(lock_);
  foreign_.release_ended();
  streams_.refresh(caller, urgent);
  for (Block* block : pools_.take_unheld()) ledger_.let_go(block);
  ledger_.recycle_finished(SIZE_MAX);
  arenas_.dissolve_empty_slabs();
}

void Reclaimer::gather_and_release_pools(const Stream* caller) {
  gather(caller, true);
  if (pools_.any_abandoned_memory() ? may_free_plain(caller) : !work_.in_capture(caller)) {
    pools_.release_abandoned();
  }
}

bool Reclaimer::may_free_plain(const Stream* caller) {
  return !work_.in_capture(caller) && (!Impatience::now() || work_.drain());
}

std::optional<Progress::Awaited> Reclaimer::oldest_fence() {
  const BlockGuard guard(lock_);
  const auto fence = streams_.clock().oldest_fence();
  const auto recorded = ledger_.deferred().oldest_fence();
  return recorded && (!fence || recorded->freed <= fence->tick) ? recorded->fence : fence;
}

bool Reclaimer::wait_for_oldest_fence() {
  const auto fence = oldest_fence();
  return fence && work_.wait_for(*fence);
}

std::vector<Progress*> Reclaimer::unfinished(const Stream* caller) {
  const BlockGuard guard(lock_);
  streams_.refresh(caller, true);
  ledger_.recycle_finished(SIZE_MAX);
  std::vector<Progress*> found = ledger_.deferred().unfinished();
  if (!streams_.clock().all_finished()) found.push_back(&streams_.clock());
  return found;
}

void Reclaimer::wait_for_all_marks(const Stream* caller) {
  work_.wait_for(unfinished(caller), caller);
}

void Reclaimer::wait_and_gather(const Stream* caller) {
  wait_for_all_marks(caller);
  gather(caller, true);
  // A graph's end may have let blocks go that other streams used in its capture.
  wait_for_all_marks(caller);
  gather_and_release_pools(caller);
}

}  // namespace tessalloc
