#pragma once

#include <map>
#include <utility>
#include <vector>

#include "backing/device_state.h"

namespace tessalloc {

// The expandable segments of one private pool: one for each stream and heap, growing at its top.
// Its handles are just as large as needed, since they never have to fit anywhere else.
// See Note [Two locks].
class MappedRanges {
 public:
  // `ample` is how many addresses a large segment should have.
  MappedRanges(DeviceState& state, Gauge& reserved, size_t ample)
      : state_(state), reserved_(reserved), ample_(ample) {}
  ~MappedRanges();
  MappedRanges(const MappedRanges&) = delete;
  MappedRanges& operator=(const MappedRanges&) = delete;

  // A taken block, or null if that needs more than `room` bytes or the device is full.
  Block* grow(Heap& heap, size_t size, Stream& stream, size_t room);

  // Gives back the handles under free blocks that are finished with, and then empty segments.
  void release_idle();

  void allow_peer(int peer);
  std::vector<Extent> extents(Address begin, Address end) const;

  // Handles that a failed driver call left at no usable address.
  size_t stranded_bytes() const;

 private:
  struct Piece {
    Extent extent;
    Segment* segment;
    bool mapped;
  };
  struct Top {
    Segment* segment = nullptr;
    Address address = 0;  // where its last hole starts
  };

  // The top's hole, or the free block just below it. Null if there is no hole.
  static Block* start_of_room(const Top& top);
  Segment& add_segment(Heap& heap, size_t size, Stream& stream);
  bool back(Top& top, size_t size);
  void release_stranded();

  DeviceState& state_;
  Gauge& reserved_;
  size_t ample_;
  std::vector<Segment*> segments_;
  std::map<std::pair<const Heap*, const Stream*>, Top> tops_;
  std::map<Address, Piece> pieces_;
  std::vector<Piece> stranded_;
};

}  // namespace tessalloc
