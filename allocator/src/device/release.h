// Every way in which memory goes back to the device.
#pragma once

#include <chrono>

#include "device/device.h"

namespace tessalloc {

// These are called outside both locks.
void empty_cache(Device& device);
void trim_pools(Device& device);
// Keeps what a peak of so many live bytes needs. See Note [Release].
void shrink_to(Device& device, size_t peak);
void release_idle_spill(Device& device);
// For someone else in this process whom the device has refused `bytes`. True if anything went back.
// It gives up, rather than hang, on work that may itself be waiting for the caller.
bool yield_to_neighbour(Device& device, size_t bytes, std::chrono::milliseconds patience);

// These are called inside the growth mutex.
// Waits for all that is freed, and for destroyed graphs, and makes their memory reusable.
void wait_and_gather(Device& device, Stream* caller);
// Gives idle memory back until `bytes` may be taken from the device, waiting only if it has to.
void make_room(Device& device, size_t bytes, Stream* caller);
// Once a capture has begun, destroyed graphs cannot be waited for. So if they hold more than the
// device has left, they go before the next pool is made.
void clear_way_for_pool(Device& device);
void note_growth(Device& device);

// Called inside the lock, which it may open. See Note [Headroom].
void restore_headroom_if_due(Device& device, Headroom::Occasion occasion,
                             std::unique_lock<SpinLock>& lock);

}  // namespace tessalloc
