#pragma once

namespace tessalloc::torch_ext {

// Makes `core` serve pinned tensors, or with `on` false leaves new ones to PyTorch.
void serve_pinned_memory(bool on);
bool has_served_pinned_memory();

}  // namespace tessalloc::torch_ext
