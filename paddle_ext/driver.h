// The few things that the adapter asks of the CUDA driver itself. Each throws Failure.
#pragma once

namespace tessalloc::paddle_ext {

// One that runs beside the legacy stream, and is never destroyed.
void* create_stream(int device);

// Makes `follower` wait, on the device, for the work now queued on `leader`. Work that is being
// captured is not queued.
void follow(int device, void* follower, void* leader);

void synchronize(int device);

}  // namespace tessalloc::paddle_ext
