#include "device/device.h"

#include "backing/paged_backing.h"
#include "backing/plain_backing.h"

namespace tessalloc {

Device::Device(int index, Driver& device_driver, const Settings& settings)
    : DeviceState(index, device_driver),
      spill_budget(settings.spill),
      mapped(has_virtual_memory() && !settings.plain_segments),
      slack(settings.slack),
      headroom(settings, traits.total_bytes),
      pools(*this, mapped) {
  if (mapped) {
    backing = std::make_unique<PagedBacking>(*this, settings);
  } else {
    backing = std::make_unique<PlainBacking>(*this);
  }
}

tessalloc_stats Device::stats() {
  const std::lock_guard guard(lock);
  tessalloc_stats out = ledger.stats();
  out.steps = static_cast<int64_t>(timeline.steps());
  out.epochs = static_cast<int64_t>(timeline.epochs());
  out.verdict = verdict;
  return out;
}

}  // namespace tessalloc
