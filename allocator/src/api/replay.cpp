#include "tessalloc/replay.h"

#include <string>
#include <unordered_map>

#include "api/boundary.h"
#include "device/requests.h"
#include "driver/model_driver.h"

namespace tessalloc {
namespace {

class Replay {
 public:
  Replay(const Settings& settings, size_t capacity, size_t pending_steps)
      : driver_(capacity, pending_steps), device_(0, driver_, settings) {}

  tessalloc_stats stats() { return device_.ledger.stats(); }

  void play(const tessalloc_event& event) {
    switch (event.kind) {
      case TESSALLOC_EVENT_ALLOCATE:
        if (live_.count(event.block)) reject(event, "is allocated twice");
        live_[event.block] = event.bytes ? allocate(device_, event.bytes, stream_of(event)) : 0;
        driver_.submit();
        break;
      case TESSALLOC_EVENT_FREE:
        deallocate(device_, address_of(event));
        live_.erase(event.block);
        break;
      case TESSALLOC_EVENT_RECORD_STREAM:
        record_stream(device_, address_of(event), driver_, stream_of(event));
        break;
      case TESSALLOC_EVENT_STEP:
        driver_.end_step();
        break;
      case TESSALLOC_EVENT_EVAL:
      case TESSALLOC_EVENT_EPOCH:
        break;
      default:
        throw Error(TESSALLOC_INVALID_ARGUMENT, "unknown event kind " + std::to_string(event.kind));
    }
  }

 private:
  [[noreturn]] static void reject(const tessalloc_event& event, const char* why) {
    throw Error(TESSALLOC_INVALID_ARGUMENT, "block " + std::to_string(event.block) + " " + why);
  }

  // The model never looks at a handle, which only has to be unique and none of the special ones.
  tessalloc_stream stream_of(const tessalloc_event& event) {
    return {&streams_[event.stream], 0, 1};
  }

  Address address_of(const tessalloc_event& event) const {
    const auto found = live_.find(event.block);
    if (found == live_.end()) reject(event, "is not live");
    return found->second;
  }

  ModelDriver driver_;
  Device device_;
  std::unordered_map<uint64_t, Address> live_;
  std::unordered_map<uint64_t, uint64_t> streams_;
};

}  // namespace
}  // namespace tessalloc

tessalloc_status tessalloc_replay(const tessalloc_event* events, size_t count, const char* settings,
                                  size_t capacity, size_t pending_steps, size_t* served,
                                  tessalloc_stats* stats, size_t stats_size) {
  using tessalloc::required;
  return tessalloc::guarded([&] {
    size_t& next = required(served, "served") = 0;
    tessalloc_stats& out = required(stats, "stats");
    if (count > 0) required(events, "events");
    tessalloc::Replay replay(tessalloc::Settings::load(settings),
                             std::min(capacity, tessalloc::kLargestSize), pending_steps);
    try {
      for (; next < count; ++next) replay.play(events[next]);
    } catch (...) {
      tessalloc::copy_out(replay.stats(), out, stats_size);
      throw;
    }
    tessalloc::copy_out(replay.stats(), out, stats_size);
  });
}
