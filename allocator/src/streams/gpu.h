// Note [What a capture rules out]
// Three questions decide what may be done now. Each is stricter than the one before.
// - PendingWork::may_unmap: no stream is found to be capturing. Memory may be unmapped or freed.
// - PendingWork::may_fence: nor can a capture be hidden from this thread. A call may touch every
//   stream of the device, as a fence or a synchronisation does.
// - Captures::may_do_anything: none is even announced. The program's finalisers may run, and pinned
//   memory may be freed.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "driver/driver.h"
#include "os/capture_watch.h"
#include "support/annotations.h"

namespace tessalloc {

constexpr size_t kStreamsUsuallyAsked = 64;

// What is known of the CUDA graph captures on one device. An adapter announces its own framework's,
// and the gate sees those of every library, on every device. See Note [Capture gate].
class Captures {
 public:
  // Unless the gate sees all, a capture may be under way at any time.
  explicit Captures(os::CaptureWatch watch) : gate_(watch.gate), sees_all_(watch.sees_all) {}

  // A capture may begin on some stream. One thread at a time calls this.
  void announce(bool stream_can_be_asked) {
    const bool alone = announced_ == 0 || announcer_ == std::this_thread::get_id();
    announcer_ = alone && stream_can_be_asked ? std::this_thread::get_id() : std::thread::id();
    ++announced_;
  }
  void retract(int count) { announced_ -= count; }
  bool is_any_announced() const { return announced_ > 0; }

  // Whether one may be under way although no stream that can be asked is capturing. That is not so
  // if this thread announced them all, as when it is only using a pool, or a failed capture was
  // never closed.
  bool may_hide() const { return is_any_announced() && announcer_ != std::this_thread::get_id(); }

  bool is_any_seen() const { return gate_ && gate_->is_any_inside(); }
  bool may_do_anything() const { return !is_any_announced() && !is_any_seen(); }
  // How many of the known streams have to be asked, for a capture that has not passed the gate.
  size_t streams_to_ask() const {
    return is_any_announced() ? SIZE_MAX : sees_all_ ? 0 : kStreamsUsuallyAsked;
  }
  uint64_t ever_seen() const { return gate_ ? gate_->entries() : 0; }
  bool began_on(StreamHandle stream) const { return gate_ && gate_->is_origin(stream); }
  // Whether the driver has to be asked if this stream is capturing. The null stream cannot be.
  bool may_include(StreamHandle stream) const { return stream && (!sees_all_ || is_any_seen()); }

  // Returns what `action` does, or false without running it if a capture is under way. No capture
  // begins meanwhile.
  template <class Action>
  bool while_there_is_none(Action&& action) NO_LOCK_ANALYSIS {
    if (!sees_all_ || !gate_->try_shut()) return false;
    const std::unique_ptr<CaptureGate, void (*)(CaptureGate*)> opener(
        gate_, [](CaptureGate* gate) { gate->open(); });
    return action();
  }

 private:
  CaptureGate* gate_;
  bool sees_all_;
  std::atomic<int> announced_{0};
  std::atomic<std::thread::id> announcer_{};
};

// A device as any allocator sees it, whose memory its streams may be using.
struct Gpu {
  Driver& driver;
  Captures captures;
};

}  // namespace tessalloc
