// What concerns all allocators of a process: forks, the exit, and neighbours whom the device has
// refused.
#pragma once

#include <cstddef>

namespace tessalloc {

class Allocator;

void enlist(Allocator& allocator);
void delist(Allocator& allocator);

// The MakeRoom of os/preload/retry.h.
bool make_room_for_neighbour(int named, size_t bytes) noexcept;

// Call it once the driver has started. The latest exit handler runs first, so the release clocks
// then stop before the driver does.
void stop_clocks_at_exit();

}  // namespace tessalloc
