// Paddle still counts allocated bytes itself. Its reserved bytes are those it got from cudaMalloc,
// so ours are added when they are read.
#include "statistics.h"

#include <string>

#include "attach.h"
#include "tessalloc/inspect.h"

namespace tessalloc::paddle_ext {
namespace {

bool includes_ours(const std::string& statistic) { return serving && statistic == "Reserved"; }

}  // namespace

tessalloc_gauge reserved_bytes(int device) {
  tessalloc_stats stats{};
  tessalloc_get_stats(core, device, &stats, sizeof stats);
  return stats.reserved_bytes[TESSALLOC_ALL];
}

// For the Python package.
EXPORTED int tessalloc_paddle_holds(int device, const char* address) {
  struct Search {
    const char* address;
    bool found;
  } search{address, false};
  const auto look = [](void* context, const tessalloc_segment_info* segment) {
    Search& current = *static_cast<Search*>(context);
    const auto* start = static_cast<const char*>(segment->address);
    current.found |= start && start <= current.address && current.address < start + segment->bytes;
  };
  const tessalloc_snapshot_visitor visitor{look, nullptr, &search};
  tessalloc_snapshot(core, device, {}, &visitor);
  return search.found ? 1 : 0;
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
