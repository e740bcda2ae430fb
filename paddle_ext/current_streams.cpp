#include "current_streams.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <unordered_set>

#include "attach.h"
#include "errors.h"
#include "fork_safe_mutex.h"
#include "tessalloc/inspect.h"

namespace tessalloc::paddle_ext {
namespace {

struct Streams {
  std::atomic<void*> home{nullptr};  // that of Paddle's context, which outlives all tensors
  std::atomic<void*> current{nullptr};
  std::atomic<bool> has_changed{false};  // until then nothing below is needed, nor the mutex
  void* trailer = nullptr;
  std::unordered_set<void*> since_change;  // live blocks that know only the current stream
};

std::array<Streams, kMostDevices>& all_streams() {
  static auto* const all = new std::array<Streams, kMostDevices>;
  return *all;
}

Streams& streams_of(int device) { return all_streams()[static_cast<size_t>(device)]; }

Original<void*(const void*)> stream_of_context(CONTEXT_STREAM);

// Tensors may be made before the context, on the legacy stream.
void record_on_live_blocks(tessalloc_stream stream) {
  const auto record = [](void* user, const tessalloc_block_info* block) {
    if (block->state != TESSALLOC_BLOCK_LIVE) return;
    tessalloc_record_stream(core, block->address, *static_cast<tessalloc_stream*>(user));
  };
  const tessalloc_snapshot_visitor visitor{nullptr, record, &stream};
  check(tessalloc_snapshot(core, stream.device, {}, &visitor));
}

}  // namespace

tessalloc_stream stream_in_use(int device, void* allocators_stream) {
  const Streams& streams = streams_of(device);
  void* home = streams.home;
  void* handle = allocators_stream == home ? streams.current.load() : allocators_stream;
  return {handle, device, handle == home};
}

void note_allocation(void* block, tessalloc_stream stream) {
  Streams& streams = streams_of(stream.device);
  if (!stream.handle) tessalloc_record_stream(core, block, {streams.home, stream.device, 1});
  if (!streams.has_changed) return;
  const std::lock_guard lock(fork_safe_mutex<Streams>());
  if (stream.handle == streams.current) streams.since_change.insert(block);
}

void record_streams(int device, void* block) {
  Streams& streams = streams_of(device);
  if (!streams.has_changed) return;
  const std::lock_guard lock(fork_safe_mutex<Streams>());
  if (streams.since_change.erase(block)) return;
  // These fail only for a block that is not ours.
  tessalloc_record_stream(core, block, {streams.home, device, 1});
  tessalloc_record_stream(core, block, stream_in_use(device, streams.home));
  tessalloc_record_stream(core, block, {streams.trailer, device, 1});
}

REPLACE(SET_DEFAULT_STREAM, void, set_default_stream, void* facade, const Place& place,
        void* stream) {
  if (serving) {
    Streams& streams = streams_of(place.device);
    streams.home = streams.current = stream;
    record_on_live_blocks({stream, place.device, 1});
  }
  paddles_set_default_stream(facade, place, stream);
}

REPLACE(SET_CONTEXT_STREAM, void, set_context_stream, void* context, void* stream,
        bool destroy_old) {
  void* old = serving ? stream_of_context(context) : nullptr;
  auto& all = all_streams();
  const auto runs_on_old = [&](const Streams& each) { return each.current == old; };
  auto* const streams = old ? std::find_if(all.begin(), all.end(), runs_on_old) : all.end();
  if (streams == all.end()) return paddles_set_context_stream(context, stream, destroy_old);

  const auto device = static_cast<int>(streams - all.begin());
  const std::lock_guard lock(fork_safe_mutex<Streams>());
  if (!streams->trailer) check(tessalloc_create_stream(device, &streams->trailer));
  if (old != streams->home) check(tessalloc_follow_stream(device, streams->trailer, old));
  streams->since_change.clear();
  streams->has_changed = true;
  paddles_set_context_stream(context, stream, destroy_old);
  streams->current = stream_of_context(context);
}

}  // namespace tessalloc::paddle_ext
