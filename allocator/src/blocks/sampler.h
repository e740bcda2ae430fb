// Note [Sampled stacks]
// A job whose speed depends on the host has small tensors, and reading a stack for each would slow
// it. So a stack is noted for a block of at least 1/4096 of the device, and for one smaller block
// in every so many bytes, which then stands for them all. Whatever fills the device thus has
// thousands of notes. Once neither the peak nor the live bytes between steps have risen for a
// while, the job is quiet and the measure is 1/64 of the device. The first allocations, and those
// of a recorded job, are all noted.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "tessalloc/origins.h"

namespace tessalloc {

// Chooses the blocks whose Python stacks are read.
class Sampler {
 public:
  explicit Sampler(size_t device_bytes) : sample_bytes_(device_bytes / 4096 + 1) {}

  size_t sample_bytes() const { return sample_bytes_; }
  void end_step(size_t live) { wake_if_above(highest_floor_, live); }

  // The block's flags, if it is chosen. `live` includes it.
  std::optional<uint32_t> choose(size_t size, size_t live, bool takes_all) {
    wake_if_above(highest_peak_, live);
    const bool is_quiet = ++requests_ > awake_until_;
    const size_t measure = is_quiet ? TESSALLOC_COARSENESS * sample_bytes_ : sample_bytes_;
    if (requests_ <= kFirstRequests || size >= measure || takes_all) return 0;
    int64_t& until_sample = until_sample_[is_quiet];
    until_sample -= static_cast<int64_t>(size);
    if (until_sample > 0) return std::nullopt;
    until_sample += next_gap(measure);
    return is_quiet ? TESSALLOC_SAMPLED | TESSALLOC_COARSE : TESSALLOC_SAMPLED;
  }

 private:
  static constexpr uint64_t kFirstRequests = 8192;
  static constexpr uint64_t kRequestsAwake = 4096;

  void wake_if_above(size_t& highest, size_t live) {
    if (live <= highest + sample_bytes_) return;
    highest = live;
    awake_until_ = requests_ + kRequestsAwake;
  }

  // Even gaps could fall on the same line of a loop every time.
  int64_t next_gap(size_t mean) {
    random_ = random_ * 6364136223846793005 + 1442695040888963407;
    return static_cast<int64_t>(mean / 2 + (random_ >> 16) % mean);
  }

  const size_t sample_bytes_;
  std::array<int64_t, 2> until_sample_ = {};  // bytes, when awake and when quiet
  uint64_t random_ = 0, requests_ = 0, awake_until_ = 0;
  size_t highest_peak_ = 0, highest_floor_ = 0;
};

}  // namespace tessalloc
