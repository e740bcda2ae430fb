// Note [Release]
// A period is an epoch or, with none in sight, a window of steps. What the last period needed will
// be needed again, and so will what two of the recent ones did. A peak far above both was a
// one-off, and goes at once; one a little above goes when several periods have done without it.
// Only a fall of the peak releases anything, so a job that repeats itself never pays, however much
// it reserves.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace tessalloc {

class Demand {
 public:
  // `provided` is the peak that the cache has grown for. Each of these returns the peak to provide
  // for from now on, if that is less.
  std::optional<size_t> end_step(size_t peak, size_t provided) {
    note(peak);
    ++steps_;
    ++steps_in_epoch_;
    // A peak that was given up has come back, so windows were too short to see it twice.
    if (given_up_ > 0 && peak + peak / 10 >= given_up_) {
      window_ = std::max(2 * window_, steps_ - given_up_at_ + 2 * window_);
      given_up_ = 0;
    }
    const bool epochs_in_sight = longest_epoch_ > 0 && steps_in_epoch_ <= 2 * longest_epoch_;
    if (++steps_in_period_ < window_ || epochs_in_sight) return std::nullopt;
    const auto needed = end_period(provided, 2);  // windows differ more than epochs do
    if (needed) {
      given_up_ = provided;
      given_up_at_ = steps_;
    }
    return needed;
  }

  // `peak` is that of whatever followed the last step.
  std::optional<size_t> end_epoch(size_t peak, size_t provided) {
    note(peak);
    // The first epoch's windows were parts of one period, not several.
    if (longest_epoch_ == 0) {
      for (const size_t earlier : std::exchange(peaks_, {})) note(earlier);
    }
    longest_epoch_ = std::max({longest_epoch_, std::exchange(steps_in_epoch_, 0), uint64_t{1}});
    given_up_ = 0;
    return end_period(provided, 4);
  }

 private:
  static constexpr size_t kRemembered = 8;
  static constexpr ptrdiff_t kSeveral = 4;

  void note(size_t peak) { peak_ = std::max(peak_, peak); }

  // Far above is by more than one part in `parts`.
  std::optional<size_t> end_period(size_t provided, size_t parts) {
    steps_in_period_ = 0;
    peaks_.push_front(std::exchange(peak_, 0));
    if (peaks_.size() > kRemembered) peaks_.pop_back();
    if (peaks_.size() < 2) return std::nullopt;
    std::vector<size_t> sorted(peaks_.begin(), peaks_.end());
    std::sort(sorted.begin(), sorted.end(), std::greater());
    if (const size_t recurring = std::max(peaks_.front(), sorted[1]);
        provided > recurring + recurring / parts) {
      return recurring;
    }
    if (peaks_.end() - peaks_.begin() < kSeveral) return std::nullopt;
    const size_t lately = *std::max_element(peaks_.begin(), peaks_.begin() + kSeveral);
    // Unless it recurs rarely, like an evaluation every fifth epoch.
    const size_t needed = std::max(lately, sorted[1]);
    return provided > needed + needed / 20 ? std::optional(needed) : std::nullopt;
  }

  std::deque<size_t> peaks_;  // of the periods, newest first
  size_t peak_ = 0;
  uint64_t window_ = 100;
  uint64_t steps_ = 0, steps_in_period_ = 0, steps_in_epoch_ = 0, longest_epoch_ = 0;
  size_t given_up_ = 0;
  uint64_t given_up_at_ = 0;
};

}  // namespace tessalloc
