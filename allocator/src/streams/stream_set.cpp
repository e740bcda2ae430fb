#include "streams/stream_set.h"

#include <algorithm>

namespace tessalloc {

bool none_captures(const Gpu& gpu, const std::vector<const Stream*>& streams) {
  return !gpu.captures.is_any_seen() &&
         std::none_of(streams.begin(), streams.end(), [&](const Stream* stream) {
           return &stream->gpu() == &gpu && gpu.driver.stream_capturing(stream->handle());
         });
}

void StreamSet::look_up(Gpu& gpu, StreamHandle handle) {
  void* key = stream_identity(handle);
  Stream*& stream = by_key_[{&gpu, key}];
  if (!stream) {
    stream = &add(gpu, handle);
    if (!handle) stream->set_persistent();
  }
  recent_ = stream;
  recent_key_ = key;
}

Stream& StreamSet::add(Gpu& gpu, StreamHandle handle) {
  return *streams_.emplace_back(std::make_unique<Stream>(gpu, handle, streams_.size(), clock_));
}

void StreamSet::refresh(const Stream* caller, bool urgent) {
  constexpr size_t kUnhurriedFences = 64;
  if (clock_.open_fences() >= kUnhurriedFences) clock_.poll();
  if (urgent || clock_.open_fences() < kUnhurriedFences) {
    clock_.fence([&](EventHandle event) REQUIRES(block_lock) {
      return home_.captures.while_there_is_none([&]() REQUIRES(block_lock) {
        return !home_.captures.may_hide() &&
               none_captures(home_, existing(caller, home_.captures.streams_to_ask())) &&
               home_.driver.record_device_event(event);
      });
    });
  }
  clock_.poll();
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

}  // namespace tessalloc
