// What happens where a step, an epoch or a phase ends. Called outside both locks.
#pragma once

#include <string>

#include "device/device.h"

namespace tessalloc {

// Returns the bytes that are still spilled.
size_t end_step(Device& device, double epoch_fraction);
void end_epoch(Device& device);
void set_phase(Device& device, const std::string& name);

}  // namespace tessalloc
