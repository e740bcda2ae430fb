// Note [Two locks]
// `DeviceState::lock` guards the blocks, the streams and the figures. It is all that a cached
// allocation or a free takes, and it is never held across a driver call that can block.
// The allocator's growth mutex is taken before it, lets one thread at a time into a Backing, and
// guards the pages. A Backing plans and claims under the lock, calls the driver outside it, and
// commits under it again.
#pragma once

#include <array>
#include <mutex>

#include "blocks/heap.h"
#include "driver/driver.h"
#include "streams/stream_set.h"
#include "support/gauge.h"
#include "support/spin_lock.h"

namespace tessalloc {

struct Tallies {
  size_t driver_calls = 0;
  size_t remapped_bytes = 0;
  size_t unmapped_bytes = 0;
  size_t stream_waits = 0;
  size_t host_waits = 0;
  size_t device_syncs = 0;
  size_t cache_flushes = 0;
  size_t ooms = 0;
};

// What a device's allocator shares with its backing.
struct DeviceState {
  DeviceState(int index, Driver& device_driver)
      : device(index), driver(device_driver), traits(driver.traits()) {}

  // The functions below take the lock themselves.

  void tally(size_t Tallies::*counter, size_t amount = 1) {
    const std::lock_guard guard(lock);
    tallies.*counter += amount;
  }

  // Precedes a driver call that may block on pending work.
  void tally_blocking_call(const Stream* caller) {
    if (streams.any_busy(lock, caller)) tally(&Tallies::host_waits);
    tally(&Tallies::driver_calls);
  }

  void add_reserved(Pool pool, size_t bytes) {
    const std::lock_guard guard(lock);
    reserved_handles.add(pool, 1);
    reserved_bytes.add(pool, bytes);
  }

  void remove_reserved(Pool pool, size_t bytes) {
    const std::lock_guard guard(lock);
    reserved_handles.remove(pool, 1);
    reserved_bytes.remove(pool, bytes);
  }

  // Makes every mark so far finished, blocking the host only if some are not. True if it did.
  bool finish_all_marks(Stream* caller) {
    {
      const std::lock_guard guard(lock);
      streams.refresh(caller, true);
      if (streams.all_finished()) return false;
      ++tallies.host_waits;
      ++tallies.device_syncs;
    }
    streams.synchronize(lock);
    return true;
  }

  const int device;
  Driver& driver;
  const DeviceTraits traits;

  SpinLock lock;
  StreamSet streams;
  std::array<Heap, kHeaps> heaps = {Heap(kSmallHeap), Heap(kLargeHeap), Heap(kLoanHeap)};
  Gauge reserved_handles;
  Gauge reserved_bytes;
  Tallies tallies;
};

}  // namespace tessalloc
