// What one device holds. Called outside both locks.
#pragma once

#include <optional>
#include <vector>

#include "device/device.h"
#include "tessalloc/inspect.h"

namespace tessalloc {

struct SegmentView {
  tessalloc_segment_info info;
  std::vector<tessalloc_block_info> blocks;
};

// `only` may be kNoPool, for all.
std::vector<SegmentView> snapshot(Device& device, tessalloc_pool only);

std::optional<tessalloc_location> locate(Device& device, Address address);
std::vector<tessalloc_pool_info> list_pools(Device& device);

}  // namespace tessalloc
