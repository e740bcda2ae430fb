#include "queues.h"

#include <algorithm>
#include <utility>

namespace simgpu {
namespace {

constexpr uintptr_t kLegacyStream = 1;
constexpr uintptr_t kPerThreadStream = 2;

// Whether an operation after the stream's first `skipped` has an access that matches.
template <class Predicate>
bool any_pending_access(const Stream& stream, uint64_t skipped, Predicate&& matches) {
  return std::any_of(stream.pending.begin(), stream.pending.end(), [&](const Operation& operation) {
    return operation.number > skipped &&
           std::any_of(operation.accesses.begin(), operation.accesses.end(), matches);
  });
}

}  // namespace

bool conflict(const Access& a, const Access& b) {
  if (!a.writes && !b.writes) return false;
  return std::any_of(a.physical.begin(), a.physical.end(), [&](const Range& mine) {
    return std::any_of(b.physical.begin(), b.physical.end(),
                       [&](const Range& theirs) { return mine.overlaps(theirs); });
  });
}

int& current_green_context() {
  thread_local int number = 0;
  return number;
}

Queues::Queues(int devices) {
  for (int device = 0; device < devices; ++device) null_streams_.push_back(&create_stream(device));
}

Stream& Queues::create_stream(int device) {
  Stream& stream = streams_.emplace_back();
  stream.device = device;
  by_handle_[&stream] = &stream;
  return stream;
}

Stream* Queues::find_stream(int device, void* handle) {
  const auto value = reinterpret_cast<uintptr_t>(handle);
  if (value <= kLegacyStream && current_green_context() != 0) {
    Stream*& stream = green_null_streams_[{device, current_green_context()}];
    if (!stream) stream = &create_stream(device);
    return stream;
  }
  if (value <= kLegacyStream) return null_streams_.at(static_cast<size_t>(device));
  if (value == kPerThreadStream) {
    Stream*& stream = per_thread_[{device, std::this_thread::get_id()}];
    if (!stream) stream = &create_stream(device);
    return stream;
  }
  const auto found = by_handle_.find(handle);
  return found == by_handle_.end() ? nullptr : found->second;
}

void Queues::enqueue(Stream& stream, Operation operation) {
  operation.number = ++stream.queued;
  stream.pending.push_back(std::move(operation));
}

void Queues::record(Event& event, Stream& stream) {
  event.capture = 0;
  event.points = {{&stream, stream.queued}};
  event.ordered_after = stream.ordered_after;
  event.ordered_after[&stream] = stream.queued;
}

void Queues::record_device(Event& event, int device) {
  event = {event.device, {}, {}};
  for (Stream& stream : streams_) {
    if (stream.device != device || stream.finished == stream.queued) continue;
    event.points.push_back({&stream, stream.queued});
    event.ordered_after[&stream] = stream.queued;
  }
}

void Queues::wait(Stream& stream, const Event& event) {
  if (event.finished()) return;
  for (const auto& [other, number] : event.ordered_after) {
    stream.ordered_after[other] = std::max(stream.ordered_after[other], number);
  }
  for (const Point& point : event.points) enqueue(stream, {0, point, {}, {}});
}

bool Queues::run(Point until) {  // NOLINT(misc-no-recursion): as deep as streams wait in a chain
  Stream& stream = *until.stream;
  if (stream.finished >= until.number) return true;
  if (stream.stuck) return false;
  while (!stream.pending.empty() && stream.pending.front().number <= until.number) {
    const Operation& operation = stream.pending.front();
    stream.finished = operation.number - 1;
    if (operation.waits_for.stream && !run(operation.waits_for)) return false;
    if (operation.effect) operation.effect();
    stream.pending.pop_front();
  }
  stream.finished = until.number;
  return true;
}

bool Queues::races(const Stream& stream, const Access& access) const {
  return std::any_of(streams_.begin(), streams_.end(), [&](const Stream& other) {
    if (&other == &stream) return false;
    const auto ordered = stream.ordered_after.find(&other);
    return any_pending_access(other, ordered == stream.ordered_after.end() ? 0 : ordered->second,
                              [&](const Access& earlier) { return conflict(earlier, access); });
  });
}

bool Queues::in_use(Range addresses) const {
  return std::any_of(streams_.begin(), streams_.end(), [&](const Stream& stream) {
    return any_pending_access(
        stream, 0, [&](const Access& access) { return access.addresses.overlaps(addresses); });
  });
}

bool Queues::busy(int device) const {
  return std::any_of(streams_.begin(), streams_.end(), [&](const Stream& stream) {
    return stream.device == device && stream.finished < stream.queued;
  });
}

}  // namespace simgpu
