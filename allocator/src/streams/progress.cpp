#include "streams/progress.h"

#include <algorithm>
#include <utility>

namespace tessalloc {

Progress::~Progress() {
  for (EventHandle event : events_) succeeds([&] { gpu_.driver.destroy_event(event); });
}

void Progress::open(Fence* fence) {
  fence->tick = fenced_ = latest_;
  fence->next = nullptr;
  (oldest_ ? newest_->next : oldest_) = fence;
  newest_ = fence;
  ++open_fences_;
}

void Progress::poll() {
  succeeds([&] {
    while (oldest_ && gpu_.driver.event_finished(oldest_->event)) set_finished(oldest_->tick);
  });
}

void Progress::set_finished(Tick tick) {
  finished_ = std::max(finished_, tick);
  fenced_ = std::max(fenced_, tick);
  while (oldest_ && finished(oldest_->tick)) {
    fences_.give(std::exchange(oldest_, oldest_->next));
    --open_fences_;
  }
}

}  // namespace tessalloc
