#include "streams/stream.h"

#include <algorithm>
#include <atomic>

#include "support/error.h"

namespace tessalloc {

void* stream_identity(StreamHandle handle) {
  constexpr Address kPerThreadStream = 2;
  if (reinterpret_cast<Address>(handle) != kPerThreadStream) return handle;
  // Odd, so no stream's handle, and never reused, unlike a thread's id.
  static std::atomic<Address> next{3};
  thread_local const Address identity = next.fetch_add(2);
  return reinterpret_cast<void*>(identity);
}

Stream::~Stream() {
  for (EventHandle event : events_) succeeds([&] { driver_.destroy_event(event); });
}

void Stream::fence() {
  if (fenced_ >= clock_ || stream_identity(handle_) != identity_) return;
  Fence* fence = fences_.take();
  bool recorded = false;
  succeeds([&] {
    // An event recorded during capture would join the graph and could not be queried.
    if (driver_.stream_capturing(handle_)) return;
    if (!fence->event) fence->event = events_.emplace_back(driver_.create_event());
    driver_.record_event(fence->event, handle_);
    // Another thread may have begun one just now.
    recorded = driver_.captures == 0 || !driver_.stream_capturing(handle_);
  });
  if (!recorded) {
    fences_.give(fence);
    return;
  }
  fence->tick = fenced_ = clock_;
  fence->next = nullptr;
  (oldest_ ? newest_->next : oldest_) = fence;
  newest_ = fence;
  ++open_fences_;
}

void Stream::poll() {
  succeeds([&] {
    while (oldest_ && driver_.event_finished(oldest_->event)) set_finished(oldest_->tick);
  });
}

void Stream::set_finished(Tick tick) {
  finished_ = std::max(finished_, tick);
  fenced_ = std::max(fenced_, tick);
  while (oldest_ && oldest_->tick <= finished_) {
    Fence* closed = oldest_;
    oldest_ = closed->next;
    fences_.give(closed);
    --open_fences_;
  }
}

bool Stream::capturing() const {
  bool capturing = true;
  succeeds([&] { capturing = driver_.stream_capturing(handle_); });
  return capturing;
}

void Stream::wait_for(Mark mark) {
  const Fence* fence = mark.stream->oldest_;
  while (fence->tick < mark.tick) fence = fence->next;
  driver_.wait_event(handle_, fence->event);
}

}  // namespace tessalloc
