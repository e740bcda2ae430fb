// Opens a device's memory to other devices, processes and network cards. Called outside both locks.
#pragma once

#include <optional>

#include "device/device.h"

namespace tessalloc {

void allow_peer(Device& device, int peer);

struct Exported {
  Ticket ticket;
  size_t offset;
};

// Nothing if no live block starts at the address.
std::optional<Exported> export_block(Device& device, Address address);

void stop_remapping(Device& device);

}  // namespace tessalloc
