// Note [Postponed release]
// Nothing is refused if memory goes back late, so these never wait: see Note [Waits]. cuMemUnmap
// may itself block on pending work. So they unmap when the device is idle, or else when it has
// ended all the work that it had at an earlier attempt, which shows that no stream was stuck then.
// cuMemFree always waits for the device, so plain segments go back only when it is idle.
#pragma once

#include "device/device.h"

namespace tessalloc {

// These are called outside both locks.
// From now on, keeps what a peak of so many live bytes needs. See Note [Release].
void provide_for(Device& device, size_t peak);
// Gives back what that call, and spill, have left idle.
void release_what_is_due(Device& device);

// Called inside the growth mutex.
void note_growth(Device& device);

// Called inside the lock, which it may open. See Note [Headroom].
void restore_headroom_if_due(Device& device, Headroom::Occasion occasion,
                             std::unique_lock<SpinLock>& lock);

}  // namespace tessalloc
