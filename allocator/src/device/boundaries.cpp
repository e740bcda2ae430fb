#include "device/boundaries.h"

#include <algorithm>

#include "device/postponed_release.h"
#include "support/error.h"

namespace tessalloc {
namespace {

constexpr uint64_t kStepsPerLookAround = 16;

// Learns how much of the device others leave us.
void look_around(Device& device) {
  const size_t available = device.driver.available_bytes();
  const std::lock_guard lock(device.lock);
  const size_t ours = device.reserved_bytes.current() + available;
  device.fewest_others =
      std::min(device.fewest_others, saturating_sub(device.traits.total_bytes, ours));
  device.capacity = std::min({ours, device.limit.load(), device.traits.total_bytes});
  device.journal.record(Recorder::kCapacity, device.capacity);
}

StepEnd measure_step(Device& device, double epoch_fraction) {
  Ledger& ledger = device.ledger;
  size_t in_pools = 0;
  device.pools.for_each([&](PrivatePool& pool) { in_pools += pool.reserved().current(); });
  const size_t awaited = ledger.active_bytes() - ledger.allocated_bytes();
  return {ledger.take_step_peak(), saturating_sub(ledger.common_bytes(), awaited),
          ledger.allocated_blocks(),
          saturating_sub(device.capacity + device.spill_budget, in_pools), epoch_fraction};
}

}  // namespace

size_t end_step(Device& device, double epoch_fraction) {
  std::unique_lock lock(device.lock);
  if (device.timeline.steps() % kStepsPerLookAround < 2) {
    lock.unlock();
    succeeds([&] { look_around(device); });
    lock.lock();
  }
  device.journal.record(Recorder::kStep);
  const StepEnd step = measure_step(device, epoch_fraction);
  device.timeline.end_step(step, [&] {
    SizeCensus census;
    device.ledger.live.for_each([&](const Block& block) { census.add(block.size); });
    return census;
  });
  const auto warning = device.timeline.take_warning();
  const auto needed = device.demand.end_step(step.peak, device.ledger.provided_peak());
  lock.unlock();

  if (warning) device.warn(*warning);
  if (needed) provide_for(device, *needed);
  release_what_is_due(device);
  return device.spilled();
}

void end_epoch(Device& device) {
  std::unique_lock lock(device.lock);
  device.journal.record(Recorder::kEpoch);
  device.timeline.end_epoch();
  // Taken, so that an evaluation counts towards its epoch and not towards the next one's first
  // step.
  const auto needed =
      device.demand.end_epoch(device.ledger.take_step_peak(), device.ledger.provided_peak());
  lock.unlock();
  if (needed) provide_for(device, *needed);
  release_what_is_due(device);
}

void set_phase(Device& device, const std::string& name) {
  const std::lock_guard lock(device.lock);
  if (device.timeline.phase == name) return;
  device.timeline.phase = name;
  device.journal.record(name == "train" ? Recorder::kTrain : Recorder::kEval);
}

}  // namespace tessalloc
