// Moves spilled blocks that are still live back to the device. A write during the move would be
// lost, so they stay wherever it is not certain that none can come. Called outside both locks.
#pragma once

#include <functional>

#include "device/device.h"

namespace tessalloc {

struct ReturnTerms {
  // Whether no other thread can give any device work until the move is over.
  std::function<bool()> is_exclusive;
  // Whether to wait for pending work, rather than leave the blocks for another time.
  bool may_wait;
  std::function<Device&(int)> device_of;
};

void return_spilled(Device& device, const ReturnTerms& terms);

}  // namespace tessalloc
