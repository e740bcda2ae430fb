#include "device/release.h"

#include <chrono>
#include <thread>

#include "device/waits.h"
#include "support/error.h"

namespace tessalloc {
namespace {

using Clock = std::chrono::steady_clock;

void gather_and_release_pools(Device& device, const Stream* caller) {
  gather(device, caller, true);
  if (!device.in_capture(caller)) device.pools.release_abandoned();
}

// Returns how much is still lacking.
size_t give_back(Device& device, size_t bytes, const Stream* caller) {
  const size_t target = saturating_sub(device.reserved(), bytes);
  gather_and_release_pools(device, caller);
  if (const size_t reserved = device.reserved(); reserved > target) {
    device.backing->release_idle(reserved - target);
  }
  return saturating_sub(device.reserved(), target);
}

// The wait goes on in its own thread if it outlasts the deadline.
void wait_until(Device& device, Clock::time_point deadline) {
  std::future<void>& drain = device.background_drain;
  if (drain.valid() && drain.wait_until(deadline) != std::future_status::ready) return;
  drain = std::async(std::launch::async, [&device] {
    const Inside inside;
    succeeds([&] { wait_for_all_marks(device, nullptr); });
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

void wait_and_gather(Device& device, const Stream* caller) {
  wait_for_all_marks(device, caller);
  gather(device, caller, true);
  // A graph's end may have let blocks go that other streams used in its capture.
  wait_for_all_marks(device, caller);
  gather_and_release_pools(device, caller);
}

void make_room(Device& device, size_t bytes, const Stream* caller) {
  // At least a page, since a source may have failed for want of memory that the driver calls free.
  give_back(device, std::max<size_t>(1, saturating_sub(bytes, device.room(device.limit, 0))),
            caller);
}

void clear_way_for_pool(Device& device) {
  size_t abandoned = 0;
  std::unique_lock lock(device.lock);
  device.pools.for_each([&](PrivatePool& pool) {
    if (pool.users == 0 && pool.in_graph) abandoned += pool.reserved().current();
  });
  lock.unlock();
  if (abandoned > 0 && abandoned >= device.room(device.limit, 0)) wait_and_gather(device, nullptr);
}

void empty_cache(Device& device) {
  const Growing growing(device);
  if (device.streams.any_capturing(device.lock, device.driver, nullptr)) return;
  wait_and_gather(device, nullptr);
  {
    const std::lock_guard lock(device.lock);
    device.ledger.provide_for(0);
    for (Heap& heap : device.heaps) heap.drop_empty_bins();
    device.postponed.forget_excess();
    ++device.tallies.cache_flushes;
  }
  device.backing->release_idle(kLargestSize);
  device.imports.unmap_closed();
}

void trim_pools(Device& device) {
  const Growing growing(device);
  if (device.in_capture(nullptr)) return;
  device.pools.any_abandoned_memory() ? wait_and_gather(device, nullptr)
                                      : gather_and_release_pools(device, nullptr);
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

}  // namespace tessalloc
