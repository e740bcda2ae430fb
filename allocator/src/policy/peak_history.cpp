#include "policy/peak_history.h"

#include <algorithm>

namespace tessalloc {
namespace {

constexpr size_t kRemembered = 1024;
constexpr size_t kSeveral = 4;
constexpr size_t kLeastPatience = 7;  // periods, with a level that has recurred
constexpr size_t kPatienceInGaps = 4;
// Chance does not keep a level away for so long once it has been reached this often.
constexpr size_t kRegularVisits = 16;

size_t a_little_above(size_t peak) { return peak + peak / 20; }

}  // namespace

void PeakHistory::add(size_t peak) {
  if (peaks_.size() == kRemembered) peaks_.pop_back();
  peaks_.insert(peaks_.begin(), peak);
  if (lowered_to_ && peak > a_little_above(*lowered_to_)) has_misjudged_ = true;
}

size_t PeakHistory::take_highest() {
  const size_t highest = highest_of_last(kRemembered);
  *this = PeakHistory(latest_);
  return highest;
}

std::optional<size_t> PeakHistory::lower(size_t provided, size_t parts) {
  size_t needed = highest_of_last(latest_);
  if (peaks_.size() <= latest_ || provided <= a_little_above(needed)) return std::nullopt;
  needed = recurring_peak(needed, provided);
  if (provided <= needed + needed / parts) {
    needed = std::max(needed, highest_of_last(kSeveral));
    if (peaks_.size() < kSeveral || provided <= a_little_above(needed)) return std::nullopt;
  }
  if (has_misjudged_ && !stands_out(provided, needed)) return std::nullopt;
  return lowered_to_ = needed;
}

size_t PeakHistory::highest_of_last(size_t periods) const {
  size_t highest = 0;
  for (size_t age = 0; age < std::min(periods, peaks_.size()); ++age) {
    highest = std::max(highest, peaks_[age]);
  }
  return highest;
}

PeakHistory::Visits PeakHistory::visits_above(size_t level) const {
  Visits visits;
  size_t later = 0;
  for (size_t age = 0; age < peaks_.size(); ++age) {
    const size_t peak = peaks_[age];
    if (peak <= level) continue;
    if (visits.count++ == 0) visits.age = later = age;
    visits.longest_gap = std::max(visits.longest_gap, age - later);
    later = age;
    visits.second_highest = std::max(visits.second_highest, std::min(visits.highest, peak));
    visits.highest = std::max(visits.highest, peak);
  }
  return visits;
}

// Tries levels some percent apart, upwards from `least`.
size_t PeakHistory::recurring_peak(size_t least, size_t most) const {
  size_t recurring = least;
  for (size_t level = least, next = 0; level < most; level = next) {
    next = level + std::max(level / 25, most / 256 + 1);
    const Visits visits = visits_above(level);
    if (visits.count < 2) break;
    if (visits.age < std::max(kLeastPatience, kPatienceInGaps * visits.longest_gap)) {
      recurring = std::min(next, visits.second_highest);
    } else if (visits.count >= kRegularVisits) {
      break;  // demand has fallen, so the rarer peaks above this level are over too
    }
  }
  return recurring;
}

// A peak must exceed the recurring one by the whole range of the usual peaks, or that of every
// other period by more than half of their range.
bool PeakHistory::stands_out(size_t peak, size_t recurring) const {
  const auto recent = static_cast<ptrdiff_t>(std::min(peaks_.size(), kRegularVisits));
  const size_t lowest = *std::min_element(peaks_.begin(), peaks_.begin() + recent);
  const size_t others = std::max(recurring, visits_above(recurring).second_highest);
  return peak > recurring + (recurring - lowest) || peak > others + (others - lowest) / 5 * 3;
}

}  // namespace tessalloc
