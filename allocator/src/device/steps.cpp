#include "device/steps.h"

#include <algorithm>

#include "support/error.h"

namespace tessalloc {
namespace {

// Warnings and verdicts are about what the job needs, wherever that lies.
StepEnd with_offloaded(StepEnd step, const OffloadedStep& offloaded, size_t away) {
  step.peak = std::max(step.peak, offloaded.demand_peak);
  step.live += away;
  step.capacity += offloaded.relief + away;
  return step;
}

}  // namespace

size_t JobSteps::end_step(double epoch_fraction) {
  if (is_time_to_look_around()) succeeds([&] { look_around(); });
  const OffloadedStep offloaded = offloader_.end_step();
  std::optional<std::string> warning;
  std::optional<size_t> needed;
  {
    const BlockGuard guard(lock_);
    journal_.trace_step(ledger_.allocated_bytes());
    const StepEnd step = measure_step(epoch_fraction);
    timeline_.end_step(with_offloaded(step, offloaded, ledger_.away_bytes()),
                       [&]() REQUIRES(block_lock) {
                         SizeCensus census;
                         ledger_.for_each_live([&](const Block& block) { census.add(block.size); });
                         return census;
                       });
    warning = timeline_.take_warning();
    needed = demand_.end_step(step.peak, ledger_.provided_peak());
  }
  if (warning) warn_of_growth(*warning);
  if (needed) postponed_.provide_for(*needed);
  postponed_.release_what_is_due();
  return holdings_.spilled();
}

void JobSteps::end_epoch() {
  std::optional<size_t> needed;
  {
    const BlockGuard guard(lock_);
    journal_.trace(TraceWriter::kEpoch);
    timeline_.end_epoch();
    // Taking the peak makes an evaluation count towards its epoch, and not towards the next step.
    const size_t peak = ledger_.take_step_peak();
    needed = demand_.end_epoch(peak, ledger_.provided_peak());
  }
  if (needed) postponed_.provide_for(*needed);
  postponed_.release_what_is_due();
}

void JobSteps::set_phase(const std::string& name) {
  const BlockGuard guard(lock_);
  if (timeline_.phase == name) return;
  timeline_.phase = name;
  journal_.trace(name == "train" ? TraceWriter::kTrain : TraceWriter::kEval);
}

void JobSteps::look() {
  std::optional<size_t> needed;
  std::optional<size_t> slack;
  {
    const BlockGuard guard(lock_);
    const size_t peak = ledger_.take_look_peak();
    needed = demand_.look(peak, ledger_.provided_peak(), ledger_.byte_turnover());
    slack = demand_.look_at_slack(ledger_.byte_turnover(), holdings_.earned_slack(SIZE_MAX));
  }
  if (needed) postponed_.provide_for(*needed);
  if (slack) postponed_.provide_slack(*slack);
  if (is_left_to_clock()) postponed_.catch_up_beside_job();
}

bool JobSteps::release_beside_job() {
  return is_left_to_clock() && postponed_.release_beside_job();
}

bool JobSteps::is_left_to_clock() {
  const BlockGuard guard(lock_);
  return demand_.is_left_to_clock();
}

void JobSteps::warn_of_growth(const std::string& text) {
  if (!journal_.interpreter()) return warnings_.say(text);
  const BlockGuard guard(lock_);
  unsaid_warning_ = text;
}

std::string JobSteps::take_warning() {
  const BlockGuard guard(lock_);
  return std::exchange(unsaid_warning_, {});
}

void JobSteps::withdraw_warning() {
  const BlockGuard guard(lock_);
  timeline_.withdraw_warning();
}

void JobSteps::give_up_claim() {
  const BlockGuard guard(lock_);
  demand_.give_up_claim();
}

bool JobSteps::is_time_to_look_around() {
  constexpr uint64_t kStepsBetweenLooks = 16;
  const BlockGuard guard(lock_);
  return timeline_.steps() % kStepsBetweenLooks < 2;
}

// Learns how much of the device others leave us.
void JobSteps::look_around() {
  const size_t available = holdings_.free_on_device();
  const BlockGuard guard(lock_);
  const size_t ours = holdings_.reserved() + available;
  fewest_others_ = std::min(fewest_others_, saturating_sub(holdings_.device_bytes(), ours));
  capacity_ = std::min({ours, holdings_.limit(), holdings_.device_bytes()});
  journal_.trace(TraceWriter::kCapacity, capacity_);
}

StepEnd JobSteps::measure_step(double epoch_fraction) {
  const size_t awaited = ledger_.active_bytes() - ledger_.allocated_bytes();
  return {ledger_.take_step_peak(), saturating_sub(ledger_.common_bytes(), awaited),
          ledger_.allocated_blocks(),
          saturating_sub(capacity_ + budgets_.spill(), pools_.reserved_bytes()), epoch_fraction};
}

}  // namespace tessalloc
