// Note [Marks and fences]
// An event for every free would cost more than the free. A free only takes a mark: the next tick of
// its stream's clock. When someone needs to know whether the work before a mark has finished, a
// fence (an event) is recorded, and it stands for every mark taken so far.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "driver/driver.h"
#include "support/object_pool.h"

namespace tessalloc {

using Tick = uint64_t;

class Stream;

// What tells one stream from another: its handle, except that CU_STREAM_PER_THREAD names a
// different stream in each thread.
void* stream_identity(StreamHandle handle);

// A point in a stream's queue. The default one has no work before it.
struct Mark {
  Stream* stream = nullptr;
  Tick tick = 0;

  bool finished() const;
  // Whether another stream can be made to wait for it.
  bool awaitable() const;
};

// What is known of one stream's progress. A driver failure only ever makes that knowledge late.
class Stream {
 public:
  Stream(Driver& driver, StreamHandle handle, size_t index)
      : driver_(driver), handle_(handle), identity_(stream_identity(handle)), index_(index) {}
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  Driver& driver() const { return driver_; }
  StreamHandle handle() const { return handle_; }
  size_t index() const { return index_; }

  // A stream that is not persistent may have been destroyed, so its handle is only passed to the
  // driver during a call that vouches for it.
  bool persistent() const { return persistent_; }
  void set_persistent() { persistent_ = identity_ == handle_; }

  Mark mark() { return {this, ++clock_}; }
  Mark latest_mark() { return {this, clock_}; }
  size_t open_fences() const { return open_fences_; }

  // Covers all marks so far, unless the stream is capturing or the driver fails.
  void fence();
  void poll();
  void set_finished(Tick tick);

  // Stands for the newest fenced mark. Null if that has finished.
  EventHandle newest_fence() const { return oldest_ ? newest_->event : nullptr; }
  Mark newest_fenced_mark() { return {this, fenced_}; }

  // Asks the driver, so the stream must exist. A failure counts as capturing.
  bool capturing() const;

  // Holds this stream's later work back, on the device, until an awaitable mark has finished.
  void wait_for(Mark mark);

 private:
  friend struct Mark;

  struct Fence {
    EventHandle event = nullptr;  // stays with a recycled fence
    Tick tick = 0;
    Fence* next = nullptr;
  };

  Driver& driver_;
  StreamHandle handle_;
  void* identity_;
  size_t index_;
  bool persistent_ = false;
  Tick clock_ = 0;
  Tick fenced_ = 0;
  Tick finished_ = 0;
  Fence* oldest_ = nullptr;
  Fence* newest_ = nullptr;
  size_t open_fences_ = 0;
  ObjectPool<Fence> fences_;
  std::vector<EventHandle> events_;
};

inline bool Mark::finished() const { return !stream || tick <= stream->finished_; }
inline bool Mark::awaitable() const { return !stream || tick <= stream->fenced_; }

}  // namespace tessalloc
