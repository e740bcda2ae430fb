#include "streams/pending_work.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "support/error.h"

namespace tessalloc {
namespace {

// Even on an idle device, an event takes some microseconds to be seen as finished.
constexpr std::chrono::microseconds kEventLatency{200};

}  // namespace

std::vector<const Stream*> PendingWork::existing(const Stream* caller, size_t most) {
  const BlockGuard guard(lock_);
  return streams_.existing(caller, most);
}

bool PendingWork::may_unmap(const Stream* caller) {
  const size_t most = gpu_.captures.streams_to_ask();
  return none_captures(gpu_,
                       caller || most ? existing(caller, most) : std::vector<const Stream*>());
}

bool PendingWork::is_any_stream_busy(const Stream* caller) {
  const auto streams = existing(caller, kStreamsUsuallyAsked);
  return std::any_of(streams.begin(), streams.end(), [](const Stream* stream) {
    // Querying a capturing stream would invalidate its capture, and any stream may join one.
    const Gpu& gpu = stream->gpu();
    if (gpu.captures.may_hide() || gpu.captures.is_any_seen()) return true;
    bool busy = false;
    succeeds([&] { busy = stream->capturing() || !gpu.driver.stream_idle(stream->handle()); });
    return busy;
  });
}

bool PendingWork::is_idle() {
  Mark now;
  {
    const BlockGuard guard(lock_);
    now = streams_.nobody().mark();
    streams_.refresh(nullptr, false);
    if (now.finished() || !streams_.clock().all_fenced()) return now.finished();
  }
  if (is_any_stream_busy(nullptr)) return false;
  const auto deadline = std::chrono::steady_clock::now() + kEventLatency;
  for (bool last = false; !last; std::this_thread::yield()) {
    last = std::chrono::steady_clock::now() >= deadline;
    const BlockGuard guard(lock_);
    streams_.clock().poll();
    if (now.finished()) return true;
  }
  return false;
}

bool PendingWork::is_stuck() {
  if (!impatient_wait_.is_any_late()) return false;
  {
    const BlockGuard guard(lock_);
    streams_.clock().poll();
    if (!given_up_at_.finished()) return true;
  }
  // The work has ended, though the thread that waits for it may have yet to wake.
  return impatient_wait_.is_any_late(std::chrono::seconds(1));
}

void PendingWork::count_blocking_call(const Stream* caller) {
  if (is_any_stream_busy(caller)) tallies_.add(Tallies::kHostWaits);
  tallies_.add(Tallies::kDriverCalls);
}

bool PendingWork::synchronize(Driver& driver, EventHandle event, BackgroundCall* by) {
  const auto wait = [&driver, event] {
    event ? driver.synchronize_event(event) : driver.synchronize();
  };
  constexpr double kYear = 365 * 86400;
  if (!Impatience::now() || patience_ > kYear) {
    wait();
    return true;
  }
  const std::chrono::milliseconds limit(static_cast<int64_t>(1e3 * patience_));
  if (by) return by->ends_within(limit, wait);
  if (is_stuck()) return false;
  if (impatient_wait_.ends_within(limit, wait)) return true;
  const BlockGuard guard(lock_);
  given_up_at_ = streams_.nobody().mark();
  streams_.refresh(nullptr, true);
  return false;
}

bool PendingWork::wait_for(const Progress::Awaited& fence) {
  tallies_.add(Tallies::kHostWaits);
  if (!synchronize(fence.progress->gpu().driver, fence.event)) return false;
  const BlockGuard guard(lock_);
  fence.progress->set_finished(fence.tick);
  return true;
}

void PendingWork::wait_for(const std::vector<Progress*>& all, const Stream* caller) {
  if (all.empty()) return;
  tallies_.add(Tallies::kHostWaits);
  tallies_.add(Tallies::kDeviceSyncs);
  for (Progress* progress : all) catch_up_with(*progress, caller);
}

void PendingWork::catch_up_with(Progress& progress, const Stream* caller) {
  Tick latest = 0;
  std::optional<Progress::Awaited> fence;
  {
    const BlockGuard guard(lock_);
    if (progress.all_finished()) return;
    latest = progress.latest();
    fence = progress.newest_fence();
  }
  const Gpu& gpu = progress.gpu();
  // Another device's capturing streams are not among ours.
  const bool may_wait_for_all =
      &gpu == &gpu_ ? may_fence(caller)
                    : gpu.captures.may_do_anything() &&
                          none_captures(gpu, existing(caller, kStreamsUsuallyAsked));
  const bool whole = !(fence && fence->tick == latest) && may_wait_for_all;
  if ((!whole && !fence) || !synchronize(gpu.driver, whole ? nullptr : fence->event)) return;
  const BlockGuard guard(lock_);
  progress.set_finished(whole ? latest : fence->tick);
}

bool PendingWork::drain() {
  Mark now;
  std::vector<Progress*> unfinished;
  {
    const BlockGuard guard(lock_);
    now = streams_.nobody().mark();
    streams_.refresh(nullptr, true);
    if (now.finished()) return true;
    unfinished = {&streams_.clock()};
  }
  wait_for(unfinished, nullptr);
  const BlockGuard guard(lock_);
  return now.finished();
}

}  // namespace tessalloc
