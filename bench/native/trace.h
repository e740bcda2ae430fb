#pragma once

#include <filesystem>
#include <fstream>
#include <vector>

#include "peer.h"
#include "tessalloc/replay.h"

namespace bench {

// Events as bench/recordings.py saves them, with blocks numbered from 0.
class Trace {
 public:
  explicit Trace(const std::filesystem::path& path)
      : events_(std::filesystem::file_size(path) / sizeof(tessalloc_event)) {
    std::ifstream(path, std::ios::binary)
        .read(reinterpret_cast<char*>(events_.data()),
              static_cast<std::streamsize>(events_.size() * sizeof(tessalloc_event)));
    for (const tessalloc_event& event : events_) {
      requests_ += event.kind == TESSALLOC_EVENT_ALLOCATE;
      blocks_.resize(std::max<size_t>(blocks_.size(), event.block + 1));
    }
  }

  size_t requests() const { return requests_; }

  // `after` hears of each event, with its block.
  template <class Observer>
  void replay(Peer& peer, Observer&& after) {
    for (const tessalloc_event& event : events_) {
      c10::DataPtr& block = blocks_[event.block];
      if (event.kind == TESSALLOC_EVENT_ALLOCATE) {
        use_stream(event.stream);
        block = peer.allocate(event.bytes);
      } else if (event.kind == TESSALLOC_EVENT_FREE) {
        block.clear();
      }
      after(event, block.get());
    }
  }

  void free_the_rest() {
    for (c10::DataPtr& block : blocks_) block.clear();
  }

 private:
  std::vector<tessalloc_event> events_;
  std::vector<c10::DataPtr> blocks_;
  size_t requests_ = 0;
};

}  // namespace bench
