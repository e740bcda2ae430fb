#include "device/release.h"

#include <thread>

#include "support/error.h"

namespace tessalloc {

void Release::empty_cache() {
  const GrowthGuard growing(locks_.growth);
  if (work_.is_any_stream_capturing()) return;
  reclaimer_.wait_and_gather(nullptr);
  {
    const BlockGuard guard(locks_.blocks);
    ledger_.provide_for(0);
    for (Heap& heap : heaps_) heap.drop_empty_bins();
  }
  postponed_.cancel();
  tallies_.add(Tallies::kCacheFlushes);
  memory_.release_idle(kLargestSize);
  imports_.unmap_closed();
}

void Release::trim_pools() {
  const GrowthGuard growing(locks_.growth);
  if (work_.in_capture(nullptr)) return;
  pools_.any_abandoned_memory() ? reclaimer_.wait_and_gather(nullptr)
                                : reclaimer_.gather_and_release_pools(nullptr);
}

size_t Release::give_back(size_t bytes, const Stream* caller) {
  const size_t target = saturating_sub(holdings_.reserved(), bytes);
  reclaimer_.gather_and_release_pools(caller);
  if (holdings_.reserved() > target) memory_.release_idle(holdings_.reserved() - target);
  return saturating_sub(holdings_.reserved(), target);
}

void Release::make_room(size_t bytes, const Stream* caller) {
  // At least a page goes, since a source may have failed although the driver calls memory free.
  give_back(std::max<size_t>(1, saturating_sub(bytes, holdings_.room(holdings_.limit(), 0))),
            caller);
}

size_t Release::bytes_of_destroyed_graphs() {
  const BlockGuard guard(locks_.blocks);
  size_t total = 0;
  pools_.for_each([&](PrivatePool& pool) REQUIRES(block_lock) {
    if (pool.users == 0 && pool.in_graph) total += pool.reserved().current();
  });
  return total;
}

void Release::clear_way_for_pool() {
  const size_t abandoned = bytes_of_destroyed_graphs();
  if (abandoned > 0 && abandoned >= holdings_.room(holdings_.limit(), 0))
    reclaimer_.wait_and_gather(nullptr);
}

bool Release::yield_to_neighbour(size_t bytes, std::chrono::milliseconds patience) {
  const Deadline deadline = Deadline::clock::now() + patience;
  bool yielded = false;
  while (Deadline::clock::now() < deadline &&
         !locks_.growth.run_if_free(
             [&]() REQUIRES(growth_lock) { yielded = yield(bytes, deadline); })) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return yielded;
}

size_t Release::unallocated_bytes() {
  const BlockGuard guard(locks_.blocks);
  return saturating_sub(holdings_.reserved(), ledger_.allocated_bytes());
}

bool Release::yield(size_t bytes, Deadline deadline) {
  if (work_.in_capture(nullptr)) return false;
  const size_t available = holdings_.free_on_device();
  const size_t before = holdings_.reserved();
  const size_t idle = unallocated_bytes();
  if (bytes > available + idle || idle == 0) return false;  // a probe must not empty the cache

  // The driver rounds up, so a request can fail although its bytes are free.
  const size_t needed = std::max<size_t>(1, saturating_sub(bytes, available));
  const size_t lacking = give_back(needed + headroom_, nullptr);
  if (lacking > headroom_) {
    wait_until(deadline);
    give_back(lacking, nullptr);
  }
  return holdings_.reserved() < before;
}

// The wait goes on in its own thread if it outlasts the deadline.
void Release::wait_until(Deadline deadline) {
  if (background_wait_.valid() &&
      background_wait_.wait_until(deadline) != std::future_status::ready)
    return;
  background_wait_ = std::async(std::launch::async, [this] {
    const Inside inside;
    succeeds([&] { reclaimer_.wait_for_all_marks(nullptr); });
  });
  background_wait_.wait_until(deadline);
}

}  // namespace tessalloc
