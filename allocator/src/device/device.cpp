#include "device/device.h"

#include "backing/paged_backing.h"
#include "backing/plain_backing.h"

namespace tessalloc {

Device::Device(int index, Driver& device_driver, const Settings& settings)
    : DeviceState(index, device_driver),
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

}  // namespace tessalloc
