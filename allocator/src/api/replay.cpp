#include "tessalloc/replay.h"

#include <algorithm>
#include <string>
#include <unordered_map>

#include "api/boundary.h"
#include "device/device.h"
#include "driver/model_driver.h"

namespace tessalloc {
namespace {

class Replay {
 public:
  Replay(const Settings& settings, size_t capacity, size_t pending_steps,
         const tessalloc_replay_costs& costs)
      : driver_(capacity, pending_steps, costs),
        gpu_{driver_, Captures({&gate_, true})},
        device_(0, gpu_, hooks_, settings) {}

  Device& device() { return device_; }
  tessalloc_replay_times times() const { return driver_.times(); }

  // Those after it, up to `end`, only tell how long the epoch is.
  void play(const tessalloc_event& event, const tessalloc_event* end) {
    if (steps_left_ == 0 && event.kind == TESSALLOC_EVENT_STEP) measure_epoch(&event, end);
    switch (event.kind) {
      case TESSALLOC_EVENT_ALLOCATE:
        if (live_.count(event.block)) reject(event, "is allocated twice");
        live_[event.block] =
            event.bytes ? device_.requests().allocate(event.bytes, stream_of(event)) : 0;
        driver_.submit(event.bytes);
        break;
      case TESSALLOC_EVENT_FREE:
        device_.requests().deallocate(address_of(event));
        live_.erase(event.block);
        break;
      case TESSALLOC_EVENT_RECORD_STREAM:
        device_.requests().record_stream(address_of(event), gpu_, stream_of(event));
        break;
      case TESSALLOC_EVENT_STEP:
        end_step();
        break;
      case TESSALLOC_EVENT_EVAL:
        device_.insight().history.set_phase("eval");
        break;
      case TESSALLOC_EVENT_EPOCH:
        device_.steps().end_epoch();
        [[fallthrough]];
      case TESSALLOC_EVENT_TRAIN:
        device_.insight().history.set_phase("train");
        break;
      default:
        throw Error(TESSALLOC_INVALID_ARGUMENT, "unknown event kind " + std::to_string(event.kind));
    }
  }

 private:
  void end_step() {
    driver_.end_step();
    device_.insight().history.set_phase("train");
    const auto left = static_cast<double>(--steps_left_);
    const double fraction = epoch_steps_ ? 1 - left / static_cast<double>(epoch_steps_) : 0;
    device_.steps().end_step(fraction);
  }

  void measure_epoch(const tessalloc_event* event, const tessalloc_event* end) {
    for (; event != end && event->kind != TESSALLOC_EVENT_EPOCH; ++event) {
      steps_left_ += event->kind == TESSALLOC_EVENT_STEP ? 1 : 0;
    }
    epoch_steps_ = event == end ? 0 : steps_left_;
  }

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
  CaptureGate gate_;
  Gpu gpu_;
  Hooks hooks_;
  Device device_;
  size_t steps_left_ = 0;
  size_t epoch_steps_ = 0;  // 0 if the trace ends first
  std::unordered_map<uint64_t, Address> live_;
  std::unordered_map<uint64_t, uint64_t> streams_;
};

void play_all(Replay& replay, const tessalloc_event* events, size_t count,
              const tessalloc_replay_watcher& watcher, size_t& next) {
  Device& device = replay.device();
  if (watcher.warning) {
    device.warnings().set_sink(
        [&](const std::string& text) { watcher.warning(watcher.context, text.c_str()); });
  }
  size_t reserved = 0;
  size_t spilled = 0;
  while (next < count) {
    replay.play(events[next], events + count);
    ++next;
    if (!watcher.progress) continue;
    reserved = std::max(reserved, device.holdings().reserved());
    spilled = std::max(spilled, device.holdings().spilled());
    if (next % std::max<size_t>(watcher.interval, 1) != 0 && next < count) continue;
    if (watcher.progress(watcher.context, next, std::exchange(reserved, 0),
                         std::exchange(spilled, 0)))
      return;
  }
}

}  // namespace
}  // namespace tessalloc

tessalloc_status tessalloc_replay_timed(const tessalloc_event* events, size_t count,
                                        const char* settings, size_t capacity, size_t pending_steps,
                                        const tessalloc_replay_watcher* watcher,
                                        const tessalloc_replay_costs* costs,
                                        tessalloc_replay_times* times, size_t* served,
                                        tessalloc_stats* stats, size_t stats_size) {
  using namespace tessalloc;
  return guarded([&] {
    size_t& next = required(served, "served") = 0;
    tessalloc_stats& out = required(stats, "stats");
    tessalloc_replay_times& times_out = required(times, "times");
    if (count > 0) required(events, "events");
    Replay replay(Settings::load(settings), std::min(capacity, kLargestSize), pending_steps,
                  required(costs, "costs"));
    const auto report = [&] {
      times_out = replay.times();
      copy_out(replay.device().inspector().stats(), out, stats_size);
    };
    try {
      play_all(replay, events, count, required(watcher, "watcher"), next);
    } catch (...) {
      report();
      throw;
    }
    report();
  });
}

tessalloc_status tessalloc_replay_watched(const tessalloc_event* events, size_t count,
                                          const char* settings, size_t capacity,
                                          size_t pending_steps,
                                          const tessalloc_replay_watcher* watcher, size_t* served,
                                          tessalloc_stats* stats, size_t stats_size) {
  const tessalloc_replay_costs none{};
  tessalloc_replay_times unused{};
  return tessalloc_replay_timed(events, count, settings, capacity, pending_steps, watcher, &none,
                                &unused, served, stats, stats_size);
}

tessalloc_status tessalloc_replay(const tessalloc_event* events, size_t count, const char* settings,
                                  size_t capacity, size_t pending_steps, size_t* served,
                                  tessalloc_stats* stats, size_t stats_size) {
  const tessalloc_replay_watcher nobody{};
  return tessalloc_replay_watched(events, count, settings, capacity, pending_steps, &nobody, served,
                                  stats, stats_size);
}
