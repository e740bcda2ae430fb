#include "streams/stream_set.h"

#include <algorithm>
#include <limits>

#include "support/error.h"

namespace tessalloc {
namespace {

constexpr size_t kUnhurriedFences = 64;

}  // namespace

void Prerequisites::add(Mark mark) {
  if (mark.stream == &waiter_ || mark.finished()) return;
  for (Mark& known : latest_) {
    if (known.stream != mark.stream) continue;
    known.tick = std::max(known.tick, mark.tick);
    return;
  }
  latest_.push_back(mark);
}

size_t Prerequisites::enforce() {
  for (const Mark& mark : latest_) waiter_.wait_for(mark);
  return latest_.size();
}

void StreamSet::look_up(Driver& driver, StreamHandle handle) {
  void* key = stream_identity(handle);
  Stream*& stream = by_key_[{&driver, key}];
  if (!stream) {
    stream = streams_.emplace_back(std::make_unique<Stream>(driver, handle, streams_.size())).get();
    if (!handle) stream->set_persistent();
  }
  recent_ = stream;
  recent_key_ = key;
}

Stream& StreamSet::detached(Driver& driver) {
  if (!detached_) {
    detached_ =
        streams_.emplace_back(std::make_unique<Stream>(driver, nullptr, streams_.size())).get();
    detached_->set_finished(std::numeric_limits<Tick>::max());
  }
  return *detached_;
}

void StreamSet::refresh(Stream* caller, bool urgent) {
  for (const auto& stream : streams_) {
    const bool exists = stream->persistent() || stream.get() == caller;
    if (exists && (urgent || stream->open_fences() < kUnhurriedFences)) stream->fence();
    stream->poll();
  }
}

bool StreamSet::all_finished() const {
  return std::all_of(streams_.begin(), streams_.end(),
                     [](const auto& stream) { return stream->latest_mark().finished(); });
}

bool StreamSet::any_unreachable(const Stream* caller) const {
  return std::any_of(streams_.begin(), streams_.end(), [&](const auto& stream) {
    return stream.get() != caller && !stream->persistent() && !stream->latest_mark().awaitable();
  });
}

std::vector<const Stream*> StreamSet::existing(SpinLock& state, const Stream* caller) const {
  std::vector<const Stream*> found;
  const std::lock_guard lock(state);
  for (const auto& stream : streams_) {
    if (stream->persistent() || stream.get() == caller) found.push_back(stream.get());
  }
  return found;
}

bool StreamSet::any_busy(SpinLock& state, const Stream* caller) const {
  const auto streams = existing(state, caller);
  return std::any_of(streams.begin(), streams.end(), [](const Stream* stream) {
    // Querying a capturing stream would invalidate its capture, and any stream may join one.
    if (stream->driver().capture_may_hide()) return true;
    bool busy = false;
    succeeds(
        [&] { busy = stream->capturing() || !stream->driver().stream_idle(stream->handle()); });
    return busy;
  });
}

bool StreamSet::any_capturing(SpinLock& state, const Driver& device, const Stream* caller) const {
  const auto streams = existing(state, caller);
  return std::any_of(streams.begin(), streams.end(), [&](const Stream* stream) {
    return &stream->driver() == &device && stream->driver().stream_capturing(stream->handle());
  });
}

std::set<Driver*> StreamSet::synchronize(SpinLock& state, const Stream* caller, Driver& home,
                                         bool drain) {
  struct Pending {
    Mark latest, fenced;
    EventHandle fence;
  };
  std::vector<Pending> pending;
  std::set<Driver*> devices;
  if (drain) devices.insert(&home);
  {
    const std::lock_guard lock(state);
    for (const auto& stream : streams_) {
      if (stream->latest_mark().finished()) continue;
      pending.push_back(
          {stream->latest_mark(), stream->newest_fenced_mark(), stream->newest_fence()});
      devices.insert(&stream->driver());
    }
  }
  std::set<Driver*> drained;
  for (Driver* device : devices) {
    // Another device's capturing streams are not among ours.
    const bool unsure = device == &home ? home.capture_may_hide() : device->captures > 0;
    if (unsure || any_capturing(state, *device, caller)) continue;
    device->synchronize();
    drained.insert(device);
  }
  for (auto& [latest, fenced, fence] : pending) {
    const bool whole = drained.count(&latest.stream->driver()) != 0;
    if (!whole && fence) latest.stream->driver().synchronize_event(fence);
    const std::lock_guard lock(state);
    latest.stream->set_finished(whole ? latest.tick : fenced.tick);
  }
  return drained;
}

}  // namespace tessalloc
