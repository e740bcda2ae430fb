#include "allocator.h"

#include <string>

#include "device/access.h"
#include "device/boundaries.h"
#include "device/waits.h"
#include "driver/cuda_driver.h"
#include "process.h"
#include "support/error.h"

namespace tessalloc {

namespace {

// Now, rather than when a day of training depends on it.
void check_spill(Device& device) {
  try {
    if (!device.mapped) throw Error(TESSALLOC_UNSUPPORTED, "plain segments cannot spill");
    const auto page = device.driver.create_host_page(device.traits.granularity);
    if (page) device.driver.release_page(*page);
  } catch (const Error& error) {
    device.warn(std::string("spill is set but will not work: ") + error.what());
  }
}

}  // namespace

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

void Allocator::set_phase(const std::string& name) {
  const std::lock_guard lock(opening_);
  phase_ = name;
  any_device([&](Device& open) {
    tessalloc::set_phase(open, name);
    return false;
  });
}

void Allocator::record(const std::string& path, uint64_t run) {
  const std::lock_guard lock(opening_);
  trace_path_ = path;
  run_ = run;
}

void Allocator::configure(Device& fresh) {
  if (limits_.count(fresh.device)) fresh.limit = limits_[fresh.device];
  if (!hooks_.empty()) fresh.journal.set_hooks(&hooks_.back());
  if (!trace_path_.empty()) {
    fresh.journal.recorder =
        std::make_unique<Recorder>(trace_path_, run_, fresh.traits.total_bytes);
  }
  tessalloc::set_phase(fresh, phase_);
  if (!fresh.has_virtual_memory() && !settings_.plain_segments &&
      !std::exchange(warned_of_plain_segments_, true)) {
    warn(
        "GPU " + std::to_string(fresh.device) +
        " has no virtual memory management, so its memory comes in plain segments, which cannot be "
        "defragmented. Set segments:plain to silence this.");
  }
  if (settings_.spill > 0) check_spill(fresh);
}

bool Allocator::is_any_capturing() {
  return any_device(
      [](Device& open) { return open.driver.captures > 0 || open.driver.is_any_capture_seen(); });
}

bool Allocator::are_all_idle() {
  return !any_device([](Device& open) { return !is_idle(open); });
}

Device& Allocator::open(int index) {
  begin_using_driver();
  const std::lock_guard lock(opening_);
  if (Device* found = device_if_open(index)) return *found;
  const auto at = static_cast<size_t>(index);
  if (!drivers_[at]) drivers_[at] = open_cuda_device(index);
  auto& opened = in_opening_order_[open_count_];
  opened = std::make_unique<Device>(index, *drivers_[at], settings_);
  configure(*opened);
  ++open_count_;
  by_index_[at] = opened.get();
  return *opened;
}

}  // namespace tessalloc
