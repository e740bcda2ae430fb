#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

namespace tessalloc {

// One step, or several in a row.
struct Steps {
  uint64_t first = 0, count = 0;
  size_t floor = SIZE_MAX;   // the fewest bytes that were live at a step's end
  size_t blocks = SIZE_MAX;  // likewise
  size_t surge = 0;          // the most that a step needed above the floor it began with

  void add(const Steps& later);
};

// A stretch of steps over which the floor rose steadily.
struct Trend {
  uint64_t first, count;
  size_t rise;
  double per_step;
  size_t surge;
};

// Recent steps one by one, and older ones ever more coarsely, in bounded memory.
class StepHistory {
 public:
  void add(const Steps& step);

  const std::deque<Steps>& recent() const { return levels_[0].buckets; }

  // Those that reach to the present, over stretches of various lengths.
  std::vector<Trend> trends() const;

 private:
  static constexpr size_t kBuckets = 64;
  static constexpr size_t kBucketsPerNext = 4;

  struct Level {
    std::deque<Steps> buckets;
    Steps next;  // of the level above
    size_t in_next = 0;
  };
  std::array<Level, 10> levels_;
};

// Whether a floor that went from `early` to `late` is a pile, and not just larger batches.
bool is_piling_up(const Steps& early, const Steps& late);

}  // namespace tessalloc
