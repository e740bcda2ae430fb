#include "device/spill_return.h"

#include <algorithm>

#include "device/waits.h"

namespace tessalloc {
namespace {

// Why the blocks cannot move now, or null.
const char* obstacle(Device& device, const ReturnTerms& terms) {
  if (device.driver.captures_ever_seen() != device.captures_before_spill) {
    return "a CUDA graph may have captured them";
  }
  // First, since a thread that is still running could give the device new work.
  if (!terms.is_exclusive()) return "another thread might write to them during the move";
  for (const int index : device.accessors) {
    Device& accessor = terms.device_of(index);
    if (accessor.driver.capture_may_hide() || accessor.in_capture(nullptr)) {
      return "a CUDA graph may be being captured";
    }
    if (!(terms.may_wait ? accessor.drain() : is_idle(accessor))) {
      return "the GPU was not known to be idle";
    }
  }
  // A callback at the end of that work may have woken one.
  return terms.is_exclusive() ? nullptr : "another thread might write to them during the move";
}

}  // namespace

void return_spilled(Device& device, const ReturnTerms& terms) {
  if (device.spilled() == 0) return;
  const Growing growing(device, std::try_to_lock);
  if (!growing) return;  // another thread is allocating
  const size_t in_use = device.backing->spilled_bytes_in_use();
  if (in_use == 0) return;
  const char* reason = obstacle(device, terms);
  if (!reason) {
    gather(device, nullptr, true);
    return device.backing->return_spilled(device.limit);
  }
  if (std::exchange(device.warned_of_stranding, true)) return;
  device.warn(format_size(in_use) + " of tensors stay spilled, and slow, because " + reason +
              ". They move back when that is safe. tessalloc.return_spilled() waits for the GPU "
              "and moves them, at a point where you know that no other thread uses it.");
}

}  // namespace tessalloc
