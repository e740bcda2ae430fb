#pragma once

#include <memory>

#include "driver/driver.h"

namespace tessalloc {

// Loads libcuda and starts the device's primary context.
std::unique_ptr<Driver> open_cuda_device(int device);

}  // namespace tessalloc
