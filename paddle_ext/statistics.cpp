// Paddle still counts allocated bytes itself. Its reserved bytes are those it got from cudaMalloc,
// so ours are added when they are read.
#include "statistics.h"

#include <string>

#include "attach.h"

namespace tessalloc::paddle_ext {
namespace {

bool includes_ours(const std::string& statistic) { return serving && statistic == "Reserved"; }

}  // namespace

tessalloc_gauge reserved_bytes(int device) {
  tessalloc_stats stats{};
  tessalloc_get_stats(core, device, &stats, sizeof stats);
  return stats.reserved_bytes[TESSALLOC_ALL];
}

REPLACE(STAT_CURRENT, int64_t, current_value, const std::string& statistic, int device) {
  const int64_t theirs = paddles_current_value(statistic, device);
  return theirs + (includes_ours(statistic) ? reserved_bytes(device).current : 0);
}

REPLACE(STAT_PEAK, int64_t, peak_value, const std::string& statistic, int device) {
  const int64_t theirs = paddles_peak_value(statistic, device);
  return theirs + (includes_ours(statistic) ? reserved_bytes(device).peak : 0);
}

REPLACE(STAT_RESET_PEAK_3, void, reset_peak_value, const std::string& statistic, int device) {
  paddles_reset_peak_value(statistic, device);
  if (includes_ours(statistic)) tessalloc_reset_peaks(core, device);
}

}  // namespace tessalloc::paddle_ext
