// A graph keeps the cache that Paddle makes for it, which never gives a chunk back while the graph
// lives. Those chunks come from a private pool of the core, one for each capture.
#pragma once

#include <optional>

#include "tessalloc/pools.h"

namespace tessalloc::paddle_ext {

struct Capture {
  tessalloc_pool pool;
  tessalloc_stream stream;
};

// Paddle allows one at a time in a process.
bool is_any_capture_open();
std::optional<Capture> open_capture(int device);

// Does nothing during a capture, which it would spoil.
void synchronize_unless_capturing(int device);

}  // namespace tessalloc::paddle_ext
