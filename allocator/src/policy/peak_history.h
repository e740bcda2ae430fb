// Note [Release]
// A job's life is cut into periods, each with a peak of live bytes. What the latest period needed
// will be needed again. So will a level that several periods have reached, until it has stayed away
// four times as long as it ever did before. A level that is given up and comes back is thus kept
// four times as long the next time, so release settles whatever the peaks' period is.
//
// A peak far above these was a one-off, and goes at once. One a little above goes when several
// periods have done without it. Random peaks set a new record now and then, which is no one-off. So
// once a release has proved wrong, a one-off must also stand out from the range of the others.
//
// Only a fall of the peak releases anything, so a job that repeats itself never pays, however much
// it reserves.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace tessalloc {

class PeakHistory {
 public:
  // The peaks of the `latest` periods are always provided for.
  explicit PeakHistory(size_t latest) : latest_(latest) {}

  void add(size_t peak);
  // Forgets all periods, and returns their highest peak.
  size_t take_highest();

  // `provided` is the peak that the cache has grown for. Returns the peak to provide for from now
  // on, if that is less. Far above is by more than one part in `parts`.
  std::optional<size_t> lower(size_t provided, size_t parts);

 private:
  // The periods whose peaks were above some level.
  struct Visits {
    size_t count = 0;
    size_t age = 0;  // of the latest, in periods
    size_t longest_gap = 0;
    size_t highest = 0, second_highest = 0;
  };

  size_t highest_of_last(size_t periods) const;
  Visits visits_above(size_t level) const;
  size_t recurring_peak(size_t least, size_t most) const;
  bool stands_out(size_t peak, size_t recurring) const;

  size_t latest_;
  std::vector<size_t> peaks_;  // newest first
  std::optional<size_t> lowered_to_;
  bool has_misjudged_ = false;
};

}  // namespace tessalloc
