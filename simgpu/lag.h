// A seeded schedule of how far each stream is behind the host.
//
// Only a query can tell that work has ended by itself, so the schedule just answers queries. Work
// that the host has not seen end stays pending, and is checked against whatever comes later.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>

#include "queues.h"

namespace simgpu {

class Lag {
 public:
  explicit Lag(uint64_t seed = 0) : seed_(seed) {}

  bool enabled() const { return seed_ != 0; }

  // Time passes as work is queued. A stream's queue is finite, as a real one is.
  void after_launch(Stream& stream) {
    constexpr size_t kQueueLength = 4096;
    ++launches_;
    queries_.clear();
    if (stream.pending.size() > kQueueLength) Queues::run({&stream, stream.pending.front().number});
  }

  // Whether a query finds that the stream has come this far. A host that only polls gets there.
  bool reached(Point point) {
    constexpr int kQueriesOfAnIdleHost = 16;
    return point.stream->queued - point.number >= distance(*point.stream) ||
           ++queries_[{point.stream, point.number}] >= kQueriesOfAnIdleHost;
  }

 private:
  // In operations. Each stream draws a new one every so many launches.
  uint64_t distance(const Stream& stream) const {
    constexpr uint64_t kLaunchesPerDraw = 32;
    constexpr std::array<uint64_t, 6> kDistances = {0, 0, 4, 32, 256, UINT64_MAX};
    const uint64_t draw = mix(mix(mix(seed_) + stream.index) + launches_ / kLaunchesPerDraw);
    return kDistances.at(draw % kDistances.size());
  }

  static uint64_t mix(uint64_t value) {
    for (int round = 0; round < 3; ++round) value = (value ^ (value >> 29)) * 0x9E3779B97F4A7C15ULL;
    return value >> 8;
  }

  uint64_t seed_;
  uint64_t launches_ = 0;
  std::map<std::pair<const Stream*, uint64_t>, int> queries_;  // since the last launch
};

}  // namespace simgpu
