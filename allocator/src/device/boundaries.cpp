#include "device/boundaries.h"

#include <algorithm>

#include "device/release.h"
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

size_t spilled_bytes(Device& device) {
  const std::lock_guard lock(device.lock);
  return device.spilled_bytes.current();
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
  if (needed) shrink_to(device, *needed);
  if (spilled_bytes(device) > 0) release_idle_spill(device);
  return spilled_bytes(device);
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
  if (needed) shrink_to(device, *needed);
  if (spilled_bytes(device) > 0) release_idle_spill(device);
}

void set_phase(Device& device, const std::string& name) {
  const std::lock_guard lock(device.lock);
  if (device.timeline.phase == name) return;
  device.timeline.phase = name;
  device.journal.record(name == "train" ? Recorder::kTrain : Recorder::kEval);
}

void return_spilled(Device& device, bool exclusive, const std::function<Driver&(int)>& driver_of) {
  const size_t spilled = spilled_bytes(device);
  if (spilled == 0) return;
  const Growing growing(device);
  const auto may_capture = [&](int accessor) {
    return accessor != device.device && driver_of(accessor).captures > 0;
  };
  if (exclusive && std::none_of(device.accessors.begin(), device.accessors.end(), may_capture) &&
      device.finish_all_marks(nullptr, true)) {
    for (const int peer : device.accessors) {
      if (peer != device.device) driver_of(peer).synchronize();
    }
    wait_and_gather(device, nullptr);
    return device.backing->return_spilled(device.limit);
  }
  if (std::exchange(device.warned_of_stranding, true)) return;
  device.warn(format_size(spilled) +
              " of tensors stay spilled, and slow, for as long as another thread or a graph "
              "capture may be using them when a step ends.");
}

}  // namespace tessalloc
