#include "insight/step_history.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "support/units.h"

namespace tessalloc {
namespace {

constexpr size_t kQuarters = 4;

// The least of each quarter ignores what a step's last batch leaves live.
std::optional<Trend> trend_over(const std::deque<Steps>& buckets, size_t count) {
  std::array<Steps, kQuarters> quarters;
  Steps all;
  for (size_t i = 0; i < count; ++i) {
    const Steps& bucket = buckets[buckets.size() - count + i];
    quarters[i * kQuarters / count].add(bucket);
    all.add(bucket);
  }
  const size_t rise = saturating_sub(quarters.back().floor, quarters.front().floor);
  for (size_t i = 1; i < kQuarters; ++i) {
    // At least two fifths of an even share.
    if (15 * saturating_sub(quarters[i].floor, quarters[i - 1].floor) <= 2 * rise)
      return std::nullopt;
  }
  if (!is_piling_up(quarters.front(), quarters.back())) return std::nullopt;
  const auto steps = static_cast<double>(quarters.back().first - quarters.front().first);
  return Trend{all.first, all.count, rise, static_cast<double>(rise) / steps, all.surge};
}

}  // namespace

void Steps::add(const Steps& later) {
  if (count == 0) first = later.first;
  count += later.count;
  floor = std::min(floor, later.floor);
  blocks = std::min(blocks, later.blocks);
  surge = std::max(surge, later.surge);
}

bool is_piling_up(const Steps& early, const Steps& late) {
  const bool more_blocks = late.blocks > early.blocks + 1;
  return more_blocks ||
         2 * saturating_sub(late.floor, early.floor) > saturating_sub(late.surge, early.surge);
}

void StepHistory::add(const Steps& step) {
  Steps bucket = step;
  for (Level& level : levels_) {
    level.buckets.push_back(bucket);
    if (level.buckets.size() > kBuckets) level.buckets.pop_front();
    level.next.add(bucket);
    if (++level.in_next < kBucketsPerNext) return;
    level.in_next = 0;
    bucket = std::exchange(level.next, {});
  }
}

std::vector<Trend> StepHistory::trends() const {
  std::vector<Trend> found;
  for (const Level& level : levels_) {
    const size_t all = round_down(level.buckets.size(), kQuarters);
    for (const size_t count : {all, size_t{32}, size_t{16}}) {
      if (count < 2 * kQuarters || count > all) continue;
      // A coarse bucket is some steps old, and the pile may have gone since.
      if (recent().back().floor < level.buckets.back().floor) continue;
      if (const auto trend = trend_over(level.buckets, count)) found.push_back(*trend);
    }
  }
  return found;
}

}  // namespace tessalloc
