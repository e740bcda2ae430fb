// The ways in which memory goes back to the device because someone needs it, or has asked.
#pragma once

#include <chrono>

#include "device/device.h"

namespace tessalloc {

// These are called outside both locks.
void empty_cache(Device& device);
void trim_pools(Device& device);
// For someone else in this process whom the device has refused `bytes`. True if anything went back.
// It gives up, rather than hang, on work that may itself be waiting for the caller.
bool yield_to_neighbour(Device& device, size_t bytes, std::chrono::milliseconds patience);

// These are called inside the growth mutex.
// Waits for all that is freed, and for destroyed graphs, and makes their memory reusable.
void wait_and_gather(Device& device, const Stream* caller);
// Gives back what is finished with, until `bytes` may be taken from the device.
void make_room(Device& device, size_t bytes, const Stream* caller);
// Once a capture has begun, the memory of destroyed graphs cannot be unmapped, and a request that
// needs it is refused. So if they hold more than the device has left, they go before the next pool
// is made.
void clear_way_for_pool(Device& device);

}  // namespace tessalloc
