#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "tessalloc/tessalloc.h"

namespace tessalloc {

enum Pool : uint8_t { kSmallPool, kLargePool };

// A level with its peak and turnover, for each pool and for both together.
class Gauge {
 public:
  void add(Pool pool, size_t amount) {
    const auto change = static_cast<int64_t>(amount);
    Level& level = pools_[pool];
    level.added += change;
    level.current += change;
    level.peak = std::max(level.peak, level.current);
    peak_ = std::max(peak_, total());
  }

  void remove(Pool pool, size_t amount) { pools_[pool].current -= static_cast<int64_t>(amount); }

  size_t current() const { return static_cast<size_t>(total()); }

  // Changes the pool of something already counted, without adding to the turnover.
  void move(Pool from, Pool to, size_t amount) {
    remove(from, amount);
    add(to, amount);
    moved_ += static_cast<int64_t>(amount);
  }

  void reset_peak() {
    for (Level& level : pools_) level.peak = level.current;
    peak_ = total();
  }

  void reset_totals() {
    for (Level& level : pools_) {
      level.added = 0;
      level.at_reset = level.current;
    }
    moved_ = 0;
  }

  // Fills TESSALLOC_POOLS gauges.
  void read(tessalloc_gauge* out) const {
    const tessalloc_gauge small = out[TESSALLOC_SMALL] = pools_[kSmallPool].read();
    const tessalloc_gauge large = out[TESSALLOC_LARGE] = pools_[kLargePool].read();
    out[TESSALLOC_ALL] = {total(), peak_, small.added + large.added - moved_,
                          small.removed + large.removed - moved_};
  }

 private:
  struct Level {
    int64_t current = 0, peak = 0, added = 0, at_reset = 0;

    tessalloc_gauge read() const { return {current, peak, added, at_reset + added - current}; }
  };

  int64_t total() const { return pools_[kSmallPool].current + pools_[kLargePool].current; }

  std::array<Level, 2> pools_;
  int64_t peak_ = 0;
  int64_t moved_ = 0;
};

}  // namespace tessalloc
