#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "device_allocator.h"
#include "driver/driver.h"
#include "settings.h"

namespace tessalloc {

// All devices. Each is opened when first used, so that a process touches only its own.
class Allocator {
 public:
  explicit Allocator(const Settings& settings) : settings_(settings) {}
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  DeviceAllocator& device(int index) {
    DeviceAllocator* found = device_if_open(index);
    return found ? *found : open(index);
  }

  DeviceAllocator* device_if_open(int index) {
    if (index < 0 || index >= kMostDevices) reject_device(index);
    return by_index_[static_cast<size_t>(index)].load(std::memory_order_acquire);
  }

  Driver& driver(int index) {
    device(index);
    return *drivers_[static_cast<size_t>(index)];
  }

  // Offers each open device in turn, until `accepts` returns true.
  template <class Predicate>
  bool any_device(Predicate&& accepts) {
    const size_t count = open_count_.load(std::memory_order_acquire);
    for (size_t i = 0; i < count; ++i) {
      if (accepts(*in_opening_order_[i])) return true;
    }
    return false;
  }

 private:
  static constexpr int kMostDevices = 128;

  [[noreturn]] static void reject_device(int index);
  DeviceAllocator& open(int index);

  Settings settings_;
  std::mutex opening_;
  bool warned_of_plain_segments_ = false;
  std::array<std::unique_ptr<Driver>, kMostDevices> drivers_;  // outlive the allocators below
  std::array<std::unique_ptr<DeviceAllocator>, kMostDevices> in_opening_order_;
  std::array<std::atomic<DeviceAllocator*>, kMostDevices> by_index_ = {};
  std::atomic<size_t> open_count_{0};
};

}  // namespace tessalloc
