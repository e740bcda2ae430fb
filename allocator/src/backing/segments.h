// How segments come and go, for the device's own heaps and for those of private pools alike.
// All of these are called outside the device's lock.
#pragma once

#include <functional>
#include <vector>

#include "backing/device_state.h"

namespace tessalloc {

// Addresses for a mapped segment: `ample` bytes if they can be had, and at least `least`.
Segment reserve_segment(DeviceState& state, size_t least, size_t ample, size_t unit);

// The sizes of plain segment worth trying for a block, best first.
std::vector<size_t> plain_segment_sizes(size_t block_size);

// Adds a segment that is backed throughout, and takes its first `size` bytes for the stream.
Block* add_backed_segment(DeviceState& state, Heap& heap, const Segment& segment, size_t size,
                          Stream& stream);

// The backed segments of a heap that are free throughout and finished with. Inside the lock.
std::vector<Span> idle_backed_segments(const Heap& heap);

// Removes one of those. It is entered with the lock held, and calls `release` without it. If that
// throws, the segment stays.
void remove_backed_segment(std::unique_lock<SpinLock>& lock, const Span& whole,
                           const std::function<void()>& release);

}  // namespace tessalloc
