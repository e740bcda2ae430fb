#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>

#include "backing/backing.h"
#include "backing/device_state.h"
#include "device/headroom.h"
#include "device/ledger.h"
#include "pools/pool_set.h"
#include "settings.h"
#include "sharing/exports.h"
#include "sharing/imports.h"
#include "support/reentry.h"
#include "support/warning.h"
#include "training/demand.h"
#include "training/timeline.h"

namespace tessalloc {

// Releases that could not be made yet, each with the mark of its first attempt. See Note [Postponed
// release]. They change inside the growth mutex.
struct Postponed {
  void forget_excess() {
    excess.reset();
    excess_rounds = 0;
  }

  std::optional<Mark> excess, spill, headroom;
  std::atomic<int> excess_rounds{0};
};

// All the parts of one device's allocator. The files beside this one each do one job with them.
struct Device : DeviceState {
  Device(int index, Driver& device_driver, const Settings& settings);

  bool has_virtual_memory() const { return traits.granularity != 0; }

  size_t with_slack(size_t bytes) const {
    return bytes + static_cast<size_t>(static_cast<double>(bytes) * slack);
  }

  // Outside the lock.
  tessalloc_stats stats();
  void warn(const std::string& text) const {
    warning_sink("GPU " + std::to_string(device) + ": " + text);
  }

  std::function<void(const std::string&)> warning_sink = tessalloc::warn;
  const size_t spill_budget;
  const bool mapped;  // at first
  const double slack;
  std::atomic<size_t> limit{std::numeric_limits<size_t>::max()};

  Ledger ledger{*this};
  Headroom headroom;
  Timeline timeline;
  Demand demand;
  size_t capacity = traits.total_bytes;  // that others and the limit left us, when last seen
  size_t fewest_others = SIZE_MAX;
  tessalloc_verdict verdict = TESSALLOC_NO_VERDICT;

  std::mutex growth;  // see Note [Two locks]
  std::unique_ptr<Backing> backing;
  std::unique_ptr<Backing> retired_backing;  // holds the mapped memory of a stationary device
  PoolSet pools;
  Postponed postponed;
  uint64_t captures_before_spill = 0;
  bool warned_of_spill = false;
  bool warned_of_stranding = false;
  Imports imports{*this};
  Exports exports{driver};
  std::future<void> background_drain;  // last, so that it ends before anything that it uses
};

// Holds the growth mutex.
class Growing {
 public:
  explicit Growing(Device& device) : lock_(device.growth) {}
  Growing(Device& device, std::try_to_lock_t) : lock_(device.growth, std::try_to_lock) {}

  explicit operator bool() const { return lock_.owns_lock(); }

 private:
  std::unique_lock<std::mutex> lock_;
  Inside inside_;
};

}  // namespace tessalloc
