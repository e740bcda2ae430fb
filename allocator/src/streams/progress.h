#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "streams/gpu.h"
#include "support/device_locks.h"
#include "support/error.h"
#include "support/recycler.h"

namespace tessalloc {

using Tick = uint64_t;

// How far a stream, or a whole device, is known to have got. A tick names a moment, and a fence is
// an event that stands for all the ticks before it. A driver failure only makes this knowledge
// late.
class Progress {
 public:
  // What the host can wait for, outside the block lock.
  struct Awaited {
    Progress* progress;
    EventHandle event;
    Tick tick;
  };

  explicit Progress(Gpu& gpu) : gpu_(gpu) {}
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  Gpu& gpu() const { return gpu_; }

  Tick tick() { return ++latest_; }
  Tick latest() const { return latest_; }
  bool finished(Tick tick) const { return tick <= finished_; }
  bool all_finished() const { return finished(latest_); }
  bool all_fenced() const { return latest_ <= fenced_; }
  size_t open_fences() const { return open_fences_; }

  // Covers all ticks so far, if `record(event)` returns true.
  template <class Record>
  void fence(Record&& record) REQUIRES(block_lock) {
    if (all_fenced()) return;
    Fence* fence = fences_.take();
    bool recorded = false;
    succeeds([&]() REQUIRES(block_lock) {
      if (!fence->event) fence->event = events_.emplace_back(gpu_.driver.create_event());
      recorded = record(fence->event);
    });
    recorded ? open(fence) : fences_.give(fence);
  }

  void poll();
  void set_finished(Tick tick);

  std::optional<Awaited> oldest_fence() { return awaited(oldest_); }
  std::optional<Awaited> newest_fence() { return awaited(oldest_ ? newest_ : nullptr); }

 private:
  struct Fence {
    EventHandle event = nullptr;  // stays with a recycled fence
    Tick tick = 0;
    Fence* next = nullptr;
  };

  void open(Fence* fence);
  std::optional<Awaited> awaited(const Fence* fence) {
    return fence ? std::optional<Awaited>({this, fence->event, fence->tick}) : std::nullopt;
  }

  Gpu& gpu_;
  Tick latest_ = 0;
  Tick fenced_ = 0;
  Tick finished_ = 0;
  Fence* oldest_ = nullptr;
  Fence* newest_ = nullptr;
  size_t open_fences_ = 0;
  Recycler<Fence, 16> fences_;
  std::vector<EventHandle> events_;
};

}  // namespace tessalloc
