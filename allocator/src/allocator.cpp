#include "allocator.h"

#include <iostream>
#include <string>

#include "device/access.h"
#include "driver/cuda_driver.h"
#include "process.h"
#include "support/error.h"

namespace tessalloc {

Allocator::Allocator(const Settings& settings) : settings_(settings) { enlist(*this); }

Allocator::~Allocator() {
  delist(*this);
  // All of them before any memory goes, since a stream may be using another device's.
  for (const auto& driver : drivers_) {
    if (driver) succeeds([&] { driver->synchronize(); });
  }
}

void Allocator::reject_device(int index) {
  throw Error(TESSALLOC_INVALID_ARGUMENT, "there is no device " + std::to_string(index));
}

void Allocator::begin_using_driver() {
  if (abandoned_) {
    throw Error(TESSALLOC_UNSUPPORTED,
                "CUDA cannot be used in the child of a fork that followed its first use. Start the "
                "child with spawn or forkserver");
  }
  uses_driver_ = true;
}

void Allocator::abandon_in_child() {
  if (!uses_driver_) return;
  any_device([](Device& open) {
    open.exports.stop_listening();
    return false;
  });
  open_count_ = 0;
  for (auto& open : by_index_) open = nullptr;
  abandoned_ = true;
}

void Allocator::set_limit(int index, size_t bytes) {
  begin_using_driver();
  if (!device_if_open(index)) check_cuda_device(index);
  const std::lock_guard lock(opening_);
  limits_[index] = bytes;
  if (Device* open = device_if_open(index)) open->limit = bytes;
}

void Allocator::set_hooks(const tessalloc_hooks& hooks) {
  if (abandoned_) return;
  const std::lock_guard lock(opening_);
  hooks_.push_back(hooks);
  any_device([&](Device& open) {
    open.journal.set_hooks(&hooks_.back());
    return false;
  });
}

void Allocator::stop_remapping() {
  if (abandoned_) return;
  {
    const std::lock_guard lock(opening_);
    settings_.plain_segments = true;
  }
  any_device([](Device& open) {
    tessalloc::stop_remapping(open);
    return false;
  });
}

Device& Allocator::open(int index) {
  begin_using_driver();
  const std::lock_guard lock(opening_);
  if (Device* found = device_if_open(index)) return *found;
  const auto at = static_cast<size_t>(index);
  if (!drivers_[at]) drivers_[at] = open_cuda_device(index);
  auto& opened = in_opening_order_[open_count_];
  opened = std::make_unique<Device>(index, *drivers_[at], settings_);
  if (limits_.count(index)) opened->limit = limits_[index];
  if (!hooks_.empty()) opened->journal.set_hooks(&hooks_.back());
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
