#include "captures.h"

#include <atomic>
#include <map>
#include <vector>

#include "attach.h"
#include "current_streams.h"
#include "errors.h"
#include "fork_safe_mutex.h"

namespace tessalloc::paddle_ext {
namespace {

// Graphs may share one of Paddle's pools, and then each other's chunks.
struct GraphPool {
  int graphs = 0;
  std::vector<Capture> captures;
};

struct Captures {
  std::optional<Capture> open;
  uint64_t begun = 0;
  std::map<int64_t, GraphPool> pools;
};

Captures& captures() {
  static auto* const instance = new Captures;
  return *instance;
}

std::atomic<bool> is_open{false};

// False if one is open already, and so Paddle is about to refuse this one.
bool open(int device, void* handle) {
  const std::lock_guard lock(fork_safe_mutex<Captures>());
  if (!serving || is_open) return false;
  const Capture capture{{++captures().begun, 0}, stream_in_use(device, handle)};
  check(tessalloc_pool_retain(core, device, capture.pool, nullptr));
  check(tessalloc_pool_set_option(core, device, capture.pool, TESSALLOC_POOL_PLAIN_FIRST, 1));
  check(tessalloc_pool_open(core, capture.pool, capture.stream));
  captures().open = capture;
  is_open = true;
  return true;
}

void close() {
  const std::lock_guard lock(fork_safe_mutex<Captures>());
  if (!is_open.exchange(false)) return;
  const Capture& capture = *captures().open;
  tessalloc_pool_close(core, capture.stream.device, capture.pool);
  tessalloc_pool_release(core, capture.stream.device, capture.pool);
  captures().open.reset();
}

template <class Begin, class... Options>
void begin_with(Begin& begin, Place place, void* stream, Options... options) {
  const bool opened = open(place.device, stream);
  try {
    begin(place, stream, options...);
  } catch (...) {
    if (opened) close();
    throw;
  }
}

// `graph` is where the result goes. A capture that fails has ended too.
template <class End>
void* end_with(End& end, void* graph) {
  try {
    end(graph);
  } catch (...) {
    close();
    throw;
  }
  close();
  return graph;
}

}  // namespace

bool is_any_capture_open() { return is_open; }

std::optional<Capture> open_capture(int device) {
  const std::lock_guard lock(fork_safe_mutex<Captures>());
  const std::optional<Capture>& capture = captures().open;
  return capture && capture->stream.device == device ? capture : std::nullopt;
}

void synchronize_unless_capturing(int device) {
  const std::lock_guard lock(fork_safe_mutex<Captures>());
  if (!is_open) check(tessalloc_synchronize(device));
}

REPLACE(BEGIN_CAPTURE, void, begin_capture, Place place, void* stream, int mode) {
  begin_with(paddles_begin_capture, place, stream, mode);
}
REPLACE(BEGIN_REPLACEABLE_CAPTURE, void, begin_replaceable_capture, Place place, void* stream,
        int mode, bool is_replaceable) {
  begin_with(paddles_begin_replaceable_capture, place, stream, mode, is_replaceable);
}
REPLACE(BEGIN_CAPTURE_2_4, void, begin_capture_2_4, Place place, void* stream, int mode) {
  begin_with(paddles_begin_capture_2_4, place, stream, mode);
}

REPLACE(END_CAPTURE, void*, end_capture, void* graph) {
  return end_with(paddles_end_capture, graph);
}
REPLACE(END_CAPTURE_2_4, void*, end_capture_2_4, void* graph) {
  return end_with(paddles_end_capture_2_4, graph);
}

// Called once for each graph, just after its capture begins.
REPLACE(PREPARE_GRAPH_POOL, void, prepare_graph_pool, void* facade, int64_t id) {
  paddles_prepare_graph_pool(facade, id);
  const std::lock_guard lock(fork_safe_mutex<Captures>());
  GraphPool& pool = captures().pools[id];
  ++pool.graphs;
  if (const std::optional<Capture>& capture = captures().open) {
    check(tessalloc_pool_retain(core, capture->stream.device, capture->pool, nullptr));
    pool.captures.push_back(*capture);
  }
}

REPLACE(REMOVE_GRAPH_POOL, void, remove_graph_pool, void* facade, int64_t id) {
  paddles_remove_graph_pool(facade, id);
  const std::lock_guard lock(fork_safe_mutex<Captures>());
  GraphPool& pool = captures().pools[id];
  if (--pool.graphs > 0) return;
  for (const Capture& capture : pool.captures) {
    tessalloc_pool_release(core, capture.stream.device, capture.pool);
  }
  captures().pools.erase(id);
}

}  // namespace tessalloc::paddle_ext
