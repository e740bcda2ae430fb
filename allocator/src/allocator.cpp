#include "allocator.h"

#include <iostream>
#include <string>

#include "driver/cuda_driver.h"
#include "support/error.h"

namespace tessalloc {

Allocator::~Allocator() {
  // All of them before any memory goes, since a stream may be using another device's.
  for (const auto& driver : drivers_) {
    if (driver) succeeds([&] { driver->synchronize(); });
  }
}

void Allocator::reject_device(int index) {
  throw Error(TESSALLOC_INVALID_ARGUMENT, "there is no device " + std::to_string(index));
}

DeviceAllocator& Allocator::open(int index) {
  const std::lock_guard lock(opening_);
  if (DeviceAllocator* found = device_if_open(index)) return *found;
  const auto at = static_cast<size_t>(index);
  if (!drivers_[at]) drivers_[at] = open_cuda_device(index);
  auto& opened = in_opening_order_[open_count_];
  opened = std::make_unique<DeviceAllocator>(index, *drivers_[at], settings_);
  if (!opened->has_virtual_memory() && !settings_.plain_segments && !warned_of_plain_segments_) {
    warned_of_plain_segments_ = true;
    std::cerr << "tessalloc: warning: GPU " + std::to_string(index) +
                     " has no virtual memory management, so its memory comes in plain segments, "
                     "which cannot be defragmented. Set segments:plain to silence this.\n";
  }
  ++open_count_;
  by_index_[at] = opened.get();
  return *opened;
}

}  // namespace tessalloc
