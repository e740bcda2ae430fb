#include "streams/stream_set.h"

#include <algorithm>
#include <set>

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

bool StreamSet::any_busy(SpinLock& state, const Stream* caller) const {
  std::vector<const Stream*> existing;
  {
    const std::lock_guard lock(state);
    for (const auto& stream : streams_) {
      if (stream->persistent() || stream.get() == caller) existing.push_back(stream.get());
    }
  }
  return std::any_of(existing.begin(), existing.end(), [](const Stream* stream) {
    bool busy = false;
    succeeds([&] {
      // Querying a capturing stream would invalidate its capture.
      busy = !stream->driver().stream_capturing(stream->handle()) &&
             !stream->driver().stream_idle(stream->handle());
    });
    return busy;
  });
}

void StreamSet::synchronize(SpinLock& state) {
  std::vector<Mark> pending;
  std::set<Driver*> devices;
  {
    const std::lock_guard lock(state);
    for (const auto& stream : streams_) {
      if (stream->latest_mark().finished()) continue;
      pending.push_back(stream->latest_mark());
      devices.insert(&stream->driver());
    }
  }
  for (Driver* device : devices) device->synchronize();
  const std::lock_guard lock(state);
  for (const Mark& mark : pending) mark.stream->set_finished(mark.tick);
}

}  // namespace tessalloc
