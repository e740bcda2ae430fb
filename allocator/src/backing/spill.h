// Note [Spill]
// A request that does not fit goes into the loan heap, on every idle page of the device and on
// host-located pages for the rest. Those have no origin, so they become spare as soon as they are
// idle, and surveys leave them out unless the request is spilling. A page that still holds
// something is brought back by copying it to a page of the device and mapping that in its place.
#pragma once

#include "backing/page_pool.h"

namespace tessalloc {

// These are called outside the device's lock.

// Releases the host-located pages that are idle and finished with.
void release_idle_spill(DeviceState& state, PagePool& pages);

size_t spilled_bytes_in_use(DeviceState& state, PagePool& pages);

// No work may be pending or be submitted meanwhile, on any device that can reach these pages.
void return_spill(DeviceState& state, PagePool& pages, size_t limit);

}  // namespace tessalloc
