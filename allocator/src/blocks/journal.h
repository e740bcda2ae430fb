#pragma once

#include <memory>
#include <utility>

#include "blocks/hooks.h"
#include "streams/stream.h"
#include "trace/trace_writer.h"

namespace tessalloc {

// Passes one device's changes on to the observing hook and to the trace.
class Journal {
 public:
  Journal(int device, const Hooks& hooks) : hooks_(hooks), device_(device) {}

  // Only before the first request.
  void start_trace(std::unique_ptr<TraceWriter> writer) REQUIRES(block_lock) {
    writer_ = std::move(writer);
  }

  bool observed() const { return hooks_.observing() != nullptr; }

  [[gnu::noinline]] void report(tessalloc_action action, Address address, size_t bytes,
                                const Stream* stream, tessalloc_pool pool) const
      REQUIRES(block_lock) {
    const tessalloc_hooks* hooks = hooks_.observing();
    if (!hooks) return;
    const Inside inside;
    const tessalloc_change change{action,
                                  device_,
                                  reinterpret_cast<void*>(address),
                                  bytes,
                                  stream ? stream->handle() : nullptr,
                                  pool};
    hooks->observe(hooks->context, &change);
  }

  void trace(TraceWriter::Kind kind, uint64_t number = 0, uint64_t tag = 0) const
      REQUIRES(block_lock) {
    if (writer_) writer_->write(kind, number, tag);
  }
  // Returns the block's number in the trace.
  uint64_t trace_allocation(size_t bytes, const Stream& stream) const REQUIRES(block_lock) {
    return writer_ ? writer_->write_allocation(bytes, stream.index()) : 0;
  }

  int64_t next_serial() REQUIRES(block_lock) { return serials_++; }

 private:
  const Hooks& hooks_;
  int device_;
  std::unique_ptr<TraceWriter> writer_ GUARDED_BY(block_lock);
  int64_t serials_ GUARDED_BY(block_lock) = 0;
};

}  // namespace tessalloc
