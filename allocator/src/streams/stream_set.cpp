#include "streams/stream_set.h"

#include <algorithm>

#include "support/error.h"

namespace tessalloc {
namespace {

constexpr size_t kUnhurriedFences = 64;
constexpr size_t kStreamsUsuallyAsked = 64;

bool is_capturing_on(const Driver& device, const std::vector<const Stream*>& streams) {
  return std::any_of(streams.begin(), streams.end(), [&](const Stream* stream) {
    return &stream->driver() == &device && stream->driver().stream_capturing(stream->handle());
  });
}

}  // namespace

void StreamSet::look_up(Driver& driver, StreamHandle handle) {
  void* key = stream_identity(handle);
  Stream*& stream = by_key_[{&driver, key}];
  if (!stream) {
    stream = &add(driver, handle);
    if (!handle) stream->set_persistent();
  }
  recent_ = stream;
  recent_key_ = key;
}

Stream& StreamSet::add(Driver& driver, StreamHandle handle) {
  return *streams_.emplace_back(std::make_unique<Stream>(driver, handle, streams_.size(), device_));
}

void StreamSet::refresh(const Stream* caller, bool urgent) {
  if (device_.open_fences() >= kUnhurriedFences) device_.poll();
  if (urgent || device_.open_fences() < kUnhurriedFences) {
    device_.fence([&](EventHandle event) {
      return !may_be_capturing(caller) && device_.driver().record_device_event(event);
    });
  }
  device_.poll();
}

// The driver's wrapper knows of captures by itself. This is for one that passed it by.
bool StreamSet::may_be_capturing(const Stream* caller) const {
  Driver& home = device_.driver();
  if (home.captures == 0) return caller && home.stream_capturing(caller->handle());
  return home.capture_may_hide() || is_capturing_on(home, existing(caller, SIZE_MAX));
}

std::vector<const Stream*> StreamSet::existing(const Stream* caller, size_t most) const {
  std::vector<const Stream*> found;
  if (caller) found.push_back(caller);
  for (size_t i = 0; i < std::min(most, streams_.size()); ++i) {
    if (streams_[i]->persistent() && streams_[i].get() != caller)
      found.push_back(streams_[i].get());
  }
  return found;
}

bool StreamSet::any_busy(SpinLock& state, const Stream* caller) const {
  std::unique_lock lock(state);
  const auto streams = existing(caller, kStreamsUsuallyAsked);
  lock.unlock();
  return std::any_of(streams.begin(), streams.end(), [](const Stream* stream) {
    // Querying a capturing stream would invalidate its capture, and any stream may join one.
    Driver& driver = stream->driver();
    if (driver.capture_may_hide() || driver.is_any_capture_seen()) return true;
    bool busy = false;
    succeeds([&] { busy = stream->capturing() || !driver.stream_idle(stream->handle()); });
    return busy;
  });
}

bool StreamSet::any_capturing(SpinLock& state, const Driver& device, const Stream* caller) const {
  if (device.is_any_capture_seen()) return true;
  std::unique_lock lock(state);
  const auto streams = existing(caller, device.captures > 0 ? SIZE_MAX : kStreamsUsuallyAsked);
  lock.unlock();
  return is_capturing_on(device, streams);
}

void StreamSet::wait_for(const std::vector<Progress*>& all, SpinLock& state, const Stream* caller) {
  for (Progress* progress : all) {
    std::unique_lock lock(state);
    if (progress->all_finished()) continue;
    const Tick latest = progress->latest();
    const auto fence = progress->newest_fence();
    lock.unlock();

    Driver& driver = progress->driver();
    // Another device's capturing streams are not among ours.
    const bool unsure =
        &driver == &device_.driver() ? driver.capture_may_hide() : driver.captures > 0;
    const bool whole =
        !(fence && fence->tick == latest) && !unsure && !any_capturing(state, driver, caller);
    if (!whole && !fence) continue;
    whole ? driver.synchronize() : driver.synchronize_event(fence->event);
    lock.lock();
    progress->set_finished(whole ? latest : fence->tick);
  }
}

}  // namespace tessalloc
