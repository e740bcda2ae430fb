#include "device/release.h"

#include <chrono>
#include <thread>

#include "support/error.h"

namespace tessalloc {
namespace {

using Clock = std::chrono::steady_clock;

// What can wait for the next boundary does, at the least doubt.
bool may_be_capturing(Device& device) {
  return device.driver.capture_may_hide() ||
         device.streams.any_capturing(device.lock, device.driver, nullptr);
}

void wait_for_all(Device& device, Stream* caller) {
  device.finish_all_marks(caller, device.pools.bytes_awaiting_drain() > 0);
}

// Makes what is finished with reusable, and waits for nothing.
void gather(Device& device, Stream* caller) {
  const std::vector<Block*> unheld = device.pools.take_unheld();
  std::unique_lock lock(device.lock);
  for (Block* block : unheld) device.ledger.let_go(block);
  device.streams.refresh(caller, true);
  device.ledger.recycle_finished();
  device.ledger.arenas.dissolve_empty_slabs();
  for (Heap& heap : device.heaps) heap.drop_empty_bins();
  lock.unlock();
  if (!device.in_capture(caller)) device.pools.release_abandoned();
}

// Returns how much is still lacking.
size_t give_back(Device& device, size_t bytes, Stream* caller) {
  const size_t target = saturating_sub(device.reserved(), bytes);
  gather(device, caller);
  if (const size_t reserved = device.reserved(); reserved > target) {
    device.backing->release_idle(reserved - target);
  }
  return saturating_sub(device.reserved(), target);
}

// The wait goes on in its own thread if it outlasts the deadline.
void wait_until(Device& device, Clock::time_point deadline) {
  std::future<void>& drain = device.background_drain;
  if (drain.valid() && drain.wait_until(deadline) != std::future_status::ready) return;
  drain =
      std::async(std::launch::async, [&device, whole = device.pools.bytes_awaiting_drain() > 0] {
        succeeds([&] { device.finish_all_marks(nullptr, whole); });
      });
  drain.wait_until(deadline);
}

bool yield_while_growing(Device& device, size_t bytes, Clock::time_point deadline) {
  if (device.in_capture(nullptr)) return false;
  const size_t available = device.driver.available_bytes();
  std::unique_lock lock(device.lock);
  const size_t before = device.reserved_bytes.current();
  const size_t idle = saturating_sub(before, device.ledger.allocated_bytes());
  lock.unlock();
  if (bytes > available + idle || idle == 0) return false;  // a probe must not empty the cache

  // The driver rounds up, so a request can fail although its bytes are free.
  const size_t needed = std::max<size_t>(1, saturating_sub(bytes, available));
  const size_t lacking = give_back(device, needed + device.headroom.bytes(), nullptr);
  if (lacking > device.headroom.bytes()) {
    wait_until(device, deadline);
    give_back(device, lacking, nullptr);
  }
  return device.reserved() < before;
}

}  // namespace

void wait_and_gather(Device& device, Stream* caller) {
  wait_for_all(device, caller);
  gather(device, caller);
}

void make_room(Device& device, size_t bytes, Stream* caller) {
  // At least a page, since a source may have failed for want of memory that the driver calls free.
  const size_t needed = std::max<size_t>(1, saturating_sub(bytes, device.room(device.limit, 0)));
  if (const size_t lacking = give_back(device, needed, caller); lacking > 0) {
    wait_for_all(device, caller);
    give_back(device, lacking, caller);
  }
}

void clear_way_for_pool(Device& device) {
  const size_t abandoned = device.pools.bytes_awaiting_drain();
  if (abandoned > 0 && abandoned >= device.room(device.limit, 0)) wait_and_gather(device, nullptr);
}

void empty_cache(Device& device) {
  const Growing growing(device);
  if (device.streams.any_capturing(device.lock, device.driver, nullptr)) return;
  wait_and_gather(device, nullptr);
  {
    const std::lock_guard lock(device.lock);
    device.ledger.provide_for(0);
    ++device.tallies.cache_flushes;
  }
  device.backing->release_idle(kLargestSize);
  device.imports.unmap_closed();
}

void shrink_to(Device& device, size_t peak) {
  const Growing growing(device);
  if (may_be_capturing(device)) return;
  wait_and_gather(device, nullptr);
  std::unique_lock lock(device.lock);
  device.ledger.provide_for(peak);
  // Half the slack, so that the next steps can grow where they need to.
  size_t kept = (peak + device.with_slack(peak)) / 2;
  device.pools.for_each([&](PrivatePool& pool) { kept += pool.reserved().current(); });
  const size_t before = device.reserved_bytes.current();
  lock.unlock();
  if (before <= kept) return;
  device.backing->release_idle(before - kept);
  device.tally(&Tallies::released_bytes, before - device.reserved());
}

void release_idle_spill(Device& device) {
  const Growing growing(device);
  if (may_be_capturing(device)) return;
  wait_and_gather(device, nullptr);
  device.backing->release_idle_spill();
}

void trim_pools(Device& device) {
  const Growing growing(device);
  if (device.in_capture(nullptr)) return;
  device.pools.any_abandoned_memory() ? wait_and_gather(device, nullptr) : gather(device, nullptr);
}

bool yield_to_neighbour(Device& device, size_t bytes, std::chrono::milliseconds patience) {
  const auto deadline = Clock::now() + patience;
  while (Clock::now() < deadline) {
    if (const Growing growing(device, std::try_to_lock); growing) {
      return yield_while_growing(device, bytes, deadline);
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return false;
}

void note_growth(Device& device) {
  if (device.headroom.bytes() == 0) return;
  succeeds([&] {
    const size_t available = device.driver.available_bytes();
    const std::lock_guard lock(device.lock);
    device.headroom.note_growth(available);
  });
}

void restore_headroom_if_due(Device& device, Headroom::Occasion occasion,
                             std::unique_lock<SpinLock>& lock) {
  const size_t spare = saturating_sub(device.reserved_bytes.current(),
                                      device.with_slack(device.ledger.active_bytes()));
  if (!device.headroom.is_due(occasion, spare) || device.driver.capture_may_hide()) return;
  lock.unlock();
  // Unmapping may stall behind pending work.
  if (occasion == Headroom::kFree && device.streams.any_busy(device.lock, nullptr)) return;
  const Growing growing(device, std::try_to_lock);
  if (!growing) return;
  succeeds([&] {
    if (device.streams.any_capturing(device.lock, device.driver, nullptr)) return;
    const size_t owed = saturating_sub(device.headroom.bytes(), device.driver.available_bytes());
    {
      const std::lock_guard refreshing(device.lock);
      device.streams.refresh(nullptr, false);
    }
    if (owed > 0) device.backing->release_idle(owed);
    const size_t available = device.driver.available_bytes();
    const std::lock_guard noting(device.lock);
    device.headroom.note_repayment(available);
  });
}

}  // namespace tessalloc
