#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <string_view>

namespace tessalloc::torch_ext {

// A convolution asks for its cuDNN workspace, catches the OOM, and tries a plan that needs less.
// Spilled, that workspace would make it slow for good. Nothing marks the request, but the stack
// tells: tensors come through ATen's factories or a resize, and workspaces do not.
inline bool is_optional_workspace() {
  std::array<void*, 48> frames = {};
  const auto depth = static_cast<size_t>(backtrace(frames.data(), static_cast<int>(frames.size())));
  for (size_t i = 0; i < depth; ++i) {
    Dl_info info;
    if (!dladdr(frames[i], &info) || !info.dli_sname) continue;
    const std::string_view name = info.dli_sname;
    const auto has = [&](std::string_view part) {
      return name.find(part) != std::string_view::npos;
    };
    if (has("empty") || has("resize")) return false;
    if (has("convolution")) return true;
  }
  return false;
}

}  // namespace tessalloc::torch_ext
