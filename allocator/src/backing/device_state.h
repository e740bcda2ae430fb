// Note [Two locks]
// `DeviceState::lock` guards the blocks, the streams and the figures. It is all that a cached
// allocation or a free takes, and it is never held across a driver call that can block.
// The allocator's growth mutex is taken before it, lets one thread at a time into a Backing, and
// guards the pages. A Backing plans and claims under the lock, calls the driver outside it, and
// commits under it again.
#pragma once

#include <array>
#include <mutex>
#include <vector>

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
  size_t host_waits = 0;
  size_t device_syncs = 0;
  size_t cache_flushes = 0;
  size_t ooms = 0;
  size_t spills = 0;
  size_t returned_bytes = 0;
  size_t released_bytes = 0;
};

// What a device's allocator shares with its backing.
struct DeviceState {
  DeviceState(int index, Driver& device_driver)
      : device(index), driver(device_driver), traits(driver.traits()), journal(index) {
    tallies.driver_calls = traits.trial_calls;
  }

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

  void add_reserved(Pool pool, size_t bytes, Gauge* private_share = nullptr) {
    const std::lock_guard guard(lock);
    if (private_share) private_share->add(pool, bytes);
    reserved_handles.add(pool, 1);
    reserved_bytes.add(pool, bytes);
    journal.record(Recorder::kReserved, reserved_bytes.current());
  }

  void remove_reserved(Pool pool, size_t bytes, Gauge* private_share = nullptr) {
    const std::lock_guard guard(lock);
    if (private_share) private_share->remove(pool, bytes);
    reserved_handles.remove(pool, 1);
    reserved_bytes.remove(pool, bytes);
    journal.record(Recorder::kReserved, reserved_bytes.current());
  }

  void change_spilled(size_t bytes, bool rises) {
    const std::lock_guard guard(lock);
    rises ? spilled_bytes.add(kLargePool, bytes) : spilled_bytes.remove(kLargePool, bytes);
    journal.record(Recorder::kSpilled, spilled_bytes.current());
  }

  size_t reserved() {
    const std::lock_guard guard(lock);
    return reserved_bytes.current();
  }

  size_t spilled() {
    const std::lock_guard guard(lock);
    return spilled_bytes.current();
  }

  // What may still be taken from the device.
  size_t room(size_t limit, size_t keep_free) {
    return std::min(saturating_sub(limit, reserved()),
                    saturating_sub(driver.available_bytes(), keep_free));
  }

  // Nothing is unmapped or freed then.
  bool in_capture(const Stream* caller) {
    if (driver.captures > 0) return streams.any_capturing(lock, driver, caller);
    return driver.is_any_capture_seen() || (caller && driver.stream_capturing(caller->handle()));
  }

  // Waits for all the work that the device has now. False if a capture rules that out.
  bool drain() {
    std::unique_lock guard(lock);
    const Mark now = streams.nobody().mark();
    streams.refresh(nullptr, true);
    if (now.finished()) return true;
    ++tallies.host_waits;
    ++tallies.device_syncs;
    guard.unlock();
    streams.wait_for({&streams.device()}, lock, nullptr);
    guard.lock();
    return now.finished();
  }

  const int device;
  Driver& driver;
  const DeviceTraits traits;

  SpinLock lock;
  StreamSet streams{driver};
  Journal journal;
  std::array<Heap, kHeaps> heaps = {Heap(kSmallHeap, journal), Heap(kLargeHeap, journal),
                                    Heap(kLoanHeap, journal)};
  Gauge reserved_handles;
  Gauge reserved_bytes;
  Gauge spilled_bytes;
  Tallies tallies;

  // Guarded by the growth mutex.
  std::vector<int> accessors = {device};
  bool stationary = false;  // see tessalloc_stop_remapping
};

}  // namespace tessalloc
