#pragma once

#include "tessalloc/tessalloc.h"

namespace tessalloc::paddle_ext {

tessalloc_gauge reserved_bytes(int device);

}  // namespace tessalloc::paddle_ext
