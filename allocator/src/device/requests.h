// The cached path: one spin lock, no driver call and no malloc.
#pragma once

#include "device/device.h"

namespace tessalloc {

// `bytes` is not zero in any of these.
Address allocate(Device& device, size_t bytes, tessalloc_stream stream);
Address allocate_in_pool(Device& device, tessalloc_pool pool, size_t bytes,
                         tessalloc_stream stream);
// `pool` may be kNoPool.
Address allocate_at(Device& device, tessalloc_pool pool, Address address, size_t bytes,
                    tessalloc_stream stream);

// These two return false if no live block starts at the address.
bool deallocate(Device& device, Address address);
bool record_stream(Device& device, Address address, Driver& streams_driver,
                   tessalloc_stream stream);

}  // namespace tessalloc
