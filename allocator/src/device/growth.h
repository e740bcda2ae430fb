// What happens when a request misses the cache. Called outside both locks.
#pragma once

#include "device/device.h"

namespace tessalloc {

Address allocate_uncached(Device& device, size_t bytes, Stream& stream);
Address allocate_uncached_in_pool(Device& device, tessalloc_pool pool, size_t bytes,
                                  Stream& stream);

}  // namespace tessalloc
