#include "device/postponed_release.h"

#include "device/waits.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// The job may use pages again while they are set aside, and then a release falls short.
constexpr int kReleaseRounds = 3;

bool may_be_capturing(Device& device) {
  return device.driver.capture_may_hide() ||
         device.streams.any_capturing(device.lock, device.driver, nullptr);
}

enum class State { kUnknown, kMoving, kIdle };

// `attempt` is the mark of the first attempt that has yet to succeed.
State state_since(Device& device, std::optional<Mark>& attempt) {
  const bool idle = is_idle(device);
  const std::lock_guard lock(device.lock);
  if (!attempt) attempt = {&device.streams.nobody(), device.streams.device().latest()};
  if (!idle && !(device.mapped && !device.stationary && attempt->finished()))
    return State::kUnknown;
  attempt.reset();
  return idle ? State::kIdle : State::kMoving;
}

State release_or_postpone(Device& device, size_t bytes, std::optional<Mark>& attempt) {
  if (!attempt) device.backing->set_aside(bytes);
  const State state = state_since(device, attempt);
  if (state != State::kUnknown) device.backing->release_idle(bytes);
  return state;
}

size_t excess_bytes(Device& device) {
  const std::lock_guard lock(device.lock);
  const size_t peak = device.ledger.provided_peak();
  // Half the slack, so that the next steps can grow where they need to.
  size_t kept = (peak + device.with_slack(peak)) / 2;
  device.pools.for_each([&](PrivatePool& pool) { kept += pool.reserved().current(); });
  return saturating_sub(device.reserved_bytes.current(), kept);
}

void release_excess(Device& device) {
  Postponed& postponed = device.postponed;
  gather(device, nullptr, false);
  if (device.pools.any_abandoned_memory() && is_idle(device)) device.pools.release_abandoned();
  const size_t before = device.reserved();
  const size_t excess = excess_bytes(device);
  const State state =
      excess > 0 ? release_or_postpone(device, excess, postponed.excess) : State::kIdle;
  if (state == State::kIdle) postponed.forget_excess();
  if (state == State::kMoving) --postponed.excess_rounds;
  device.tally(&Tallies::released_bytes, before - device.reserved());
}

}  // namespace

void provide_for(Device& device, size_t peak) {
  const Growing growing(device);
  const std::lock_guard lock(device.lock);
  device.ledger.provide_for(peak);
  device.postponed.forget_excess();
  device.postponed.excess_rounds = kReleaseRounds;
}

void release_what_is_due(Device& device) {
  const bool has_spilled = device.spilled() > 0;
  if (!has_spilled && device.postponed.excess_rounds == 0) return;
  // Another thread's request may be waiting for the device.
  const Growing growing(device, std::try_to_lock);
  if (!growing || may_be_capturing(device)) return;
  if (device.postponed.excess_rounds > 0) release_excess(device);
  if (!has_spilled) return;
  gather(device, nullptr, false);
  if (state_since(device, device.postponed.spill) != State::kUnknown) {
    device.backing->release_idle_spill();
  }
}

void note_growth(Device& device) {
  if (device.headroom.bytes() == 0) return;
  device.postponed.headroom.reset();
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
  // A free must not even stall in cuMemUnmap.
  if (occasion == Headroom::kFree && device.streams.any_busy(device.lock, nullptr)) return;
  const Growing growing(device, std::try_to_lock);
  if (!growing) return;
  succeeds([&] {
    if (may_be_capturing(device)) return;
    const size_t owed = saturating_sub(device.headroom.bytes(), device.driver.available_bytes());
    if (owed > 0 && release_or_postpone(device, owed, device.postponed.headroom) == State::kUnknown)
      return;
    const size_t available = device.driver.available_bytes();
    const std::lock_guard noting(device.lock);
    device.headroom.note_repayment(available);
  });
}

}  // namespace tessalloc
