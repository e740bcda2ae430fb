// Note [Waits]
// A stream may be waiting for another rank, which in turn waits for this thread to go on. So the
// host waits for the device only where a request would otherwise be refused, or where PyTorch's
// allocator waits too. It is the host that waits, and not the requesting stream, because a program
// may synchronise its own stream, allocate, and pass the block to a library with another stream.
#pragma once

#include "device/device.h"

namespace tessalloc {

// All of these are called outside the lock. `caller` is a stream that is known to exist, or null.

// Makes what is finished with reusable. It waits for nothing, and gives nothing back to the device.
void gather(Device& device, const Stream* caller, bool urgent);

// Whether the device has no work at all. It is false with a driver that cannot tell.
bool is_idle(Device& device);

// Waits for the oldest fence that memory is waiting for. False if there is none.
bool wait_for_oldest_fence(Device& device);

// Waits for all that is freed, and for destroyed graphs. While a capture may be under way, it
// reaches only what was fenced before.
void wait_for_all_marks(Device& device, const Stream* caller);

}  // namespace tessalloc
