// Note [Capture gate]
// cuCtxRecordEvent invalidates every capture under way in its context, and no driver call says
// whether there is one on a stream that we have never seen. So the calls that begin and end a
// capture are wrapped, whoever makes them, and the event is recorded only while the gate is shut.
#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace tessalloc {

// One for the process, since a wrapper does not know its stream's device.
class CaptureGate {
 public:
  // Before a capture begins. It waits while the gate is shut, for a fence or for a release.
  void enter() {
    ++entries_;
    ++state_;
    while (state_ >= kShut) sched_yield();
  }

  // A capture that began before its call was wrapped ends without having entered.
  void leave() {
    uint64_t seen = state_;
    while (seen % kShut > 0 && !state_.compare_exchange_weak(seen, seen - 1)) {
    }
  }

  // Fails if a capture is under way. Otherwise none begins until `open`.
  bool try_shut() {
    uint64_t seen = state_;
    while (seen % kShut == 0 && !state_.compare_exchange_weak(seen, seen + kShut)) {
    }
    return seen % kShut == 0;
  }
  void open() { state_ -= kShut; }

  bool is_any_inside() const { return state_ % kShut > 0; }
  uint64_t entries() const { return entries_; }

  // The streams on which the captures under way began. The second returns whether it was one.
  void add_origin(const void* stream) { replace_origin(nullptr, stream); }
  bool remove_origin(const void* stream) { return stream && replace_origin(stream, nullptr); }
  bool is_origin(const void* stream) const {
    return stream && std::find(origins_.begin(), origins_.end(), stream) != origins_.end();
  }

 private:
  bool replace_origin(const void* old, const void* fresh) {
    return std::any_of(origins_.begin(), origins_.end(), [&](std::atomic<const void*>& place) {
      const void* expected = old;
      return place == old && place.compare_exchange_strong(expected, fresh);
    });
  }

  static constexpr uint64_t kShut = uint64_t{1} << 32;

  std::atomic<uint64_t> state_{0};  // the captures, and above them the threads that shut the gate
  std::atomic<uint64_t> entries_{0};
  std::array<std::atomic<const void*>, 256> origins_{};
};

}  // namespace tessalloc
