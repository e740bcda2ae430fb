#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace tessalloc {

// How much pinned memory one size range should hold, judging by this epoch and the last.
class PinnedDemand {
 public:
  // Returns the clock, which counts allocated bytes, as it was before.
  uint64_t note_allocation(size_t size) {
    active_ += size;
    now_.peak = std::max(now_.peak, active_);
    clock_ += size;
    return clock_ - size;
  }

  void note_release(size_t size, uint64_t born) {
    active_ -= size;
    now_.released += size;
    now_.longest_life = std::max(now_.longest_life, clock_ - born);
  }

  void end_epoch() {
    last_ = now_;
    now_ = {active_};
  }

  void forget() { last_ = now_ = {active_}; }

  size_t peak() const { return std::max(now_.peak, last_.peak); }

  // Room for gaps, and for a worse run of batches than any so far. Only memory that comes and goes
  // needs it: a buffer that is pinned once gets none.
  size_t margin() const {
    const size_t in_flux =
        std::min<size_t>(peak(), std::max(now_.longest_life, last_.longest_life));
    const bool is_recycled = now_.released + last_.released >= kTurnovers * in_flux;
    return is_recycled ? in_flux / 100 * kMarginPercent : 0;
  }

  size_t wanted(size_t request = 0) const { return std::max(peak(), active_ + request) + margin(); }

 private:
  static constexpr size_t kTurnovers = 4;
  static constexpr size_t kMarginPercent = 24;

  struct Epoch {
    size_t peak = 0;
    uint64_t released = 0, longest_life = 0;
  };

  size_t active_ = 0;
  uint64_t clock_ = 0;
  Epoch now_, last_;
};

}  // namespace tessalloc
