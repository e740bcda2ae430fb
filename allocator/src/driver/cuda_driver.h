#pragma once

#include <memory>

#include "driver/driver.h"

namespace tessalloc {

// Loads libcuda, and throws unless it shows the device. Starts no context.
void check_cuda_device(int device);

// Loads libcuda and starts the device's primary context.
std::unique_ptr<Driver> open_cuda_device(int device);

}  // namespace tessalloc
