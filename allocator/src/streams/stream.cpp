#include "streams/stream.h"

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

void Stream::fence_uses() {
  if (stream_identity(handle_) != identity_) return;
  uses_.fence([&](EventHandle event) {
    // An event recorded during capture would join the graph and could not be queried.
    if (gpu_.driver.stream_capturing(handle_)) return false;
    gpu_.driver.record_event(event, handle_);
    // Another thread may have begun one just now.
    return !gpu_.captures.is_any_announced() || !gpu_.driver.stream_capturing(handle_);
  });
}

bool Stream::capturing() const {
  bool capturing = true;
  succeeds([&] { capturing = gpu_.driver.stream_capturing(handle_); });
  return capturing;
}

}  // namespace tessalloc
