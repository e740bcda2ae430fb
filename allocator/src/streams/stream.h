// Note [Marks and fences]
// PyTorch reuses a block only on the stream that allocated it, and correct programs lean on that:
// they read a block on any other stream, free it without record_stream, and order the allocating
// stream behind the reader before it next allocates. So only that stream may reuse a freed block at
// once. Other streams get it, and it is unmapped, when all the device's work at the free has ended.
//
// An event for every free would cost more than the free. A free only takes a mark: the next tick of
// the device's clock. When someone needs to know whether the work before a mark has ended, a fence
// is recorded with cuCtxRecordEvent, and it stands for every mark taken so far.
#pragma once

#include <cstddef>

#include "streams/progress.h"
#include "support/device_locks.h"

namespace tessalloc {

class Stream;

// What tells one stream from another: its handle, except that CU_STREAM_PER_THREAD names a
// different stream in each thread.
void* stream_identity(StreamHandle handle);

// A moment on the device, and the one stream that need not wait for it. The default mark has no
// work before it.
struct Mark {
  Stream* stream = nullptr;
  Tick tick = 0;

  // Whether all work that the device had at that moment is known to have ended.
  bool finished() const REQUIRES(block_lock);
};

// A stream as one device's allocator knows it. The stream itself may be another device's.
class Stream {
 public:
  Stream(Gpu& gpu, StreamHandle handle, size_t index, Progress& device)
      : device_(device),
        handle_(handle),
        identity_(stream_identity(handle)),
        index_(index),
        gpu_(gpu),
        uses_(gpu) {}

  Gpu& gpu() const { return gpu_; }
  StreamHandle handle() const { return handle_; }
  size_t index() const { return index_; }

  // A stream that is not persistent may have been destroyed, so its handle is only passed to the
  // driver during a call that vouches for it.
  bool persistent() const REQUIRES(block_lock) { return persistent_; }
  void set_persistent() REQUIRES(block_lock) { persistent_ = identity_ == handle_; }

  Mark mark() REQUIRES(block_lock) { return {this, device_.tick()}; }

  // The stream's own progress, for the blocks that record_stream has named it for.
  Progress& uses() REQUIRES(block_lock) { return uses_; }
  // Covers all its uses so far, unless the stream is capturing or the driver fails.
  void fence_uses() REQUIRES(block_lock);

  // Asks the driver, so the stream must exist. A failure counts as capturing.
  bool capturing() const;

 private:
  friend struct Mark;

  Progress& device_ GUARDED_BY(block_lock);
  StreamHandle handle_;
  void* identity_;
  size_t index_;
  Gpu& gpu_;
  bool persistent_ GUARDED_BY(block_lock) = false;
  Progress uses_ GUARDED_BY(block_lock);
};

inline bool Mark::finished() const { return !stream || stream->device_.finished(tick); }

// Predicates by which free memory is chosen.
inline bool is_finished(const Mark& mark) REQUIRES(block_lock) { return mark.finished(); }
inline bool is_any(const Mark& /*mark*/) { return true; }

}  // namespace tessalloc
