#include "attach.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <string>

#include "tessalloc/platform.h"

namespace tessalloc::paddle_ext {
namespace {

std::string& library_path() {
  static auto* const path = new std::string;
  return *path;
}

// The search covers Paddle's own libraries, and never this one.
void* look_up(const char* symbol) { return tessalloc_find_symbol(library_path().c_str(), symbol); }

// Each under any of its names. With one missing, a cache, a stream or a graph would go unseen.
constexpr std::array<std::array<const char*, 3>, 18> kNeeded = {{
    {NEW_AUTO_GROWTH_3, NEW_AUTO_GROWTH_2},
    {NEW_STREAM_SAFE},
    {STREAM_SAFE_ALLOCATE},
    {STREAM_SAFE_RELEASE},
    {STREAM_SAFE_STREAM},
    {UNCACHED_ALLOCATE},
    {GPU_MALLOC},
    {GPU_FREE},
    {GPU_LIMIT},
    {SET_DEFAULT_STREAM},
    {SET_CONTEXT_STREAM},
    {CONTEXT_STREAM},
    {BEGIN_CAPTURE, BEGIN_CAPTURE_2_4, BEGIN_REPLACEABLE_CAPTURE},
    {END_CAPTURE, END_CAPTURE_2_4},
    {PREPARE_GRAPH_POOL},
    {REMOVE_GRAPH_POOL},
    {STAT_CURRENT},
    {THROW_TO_PYTHON},
}};

}  // namespace

const char* missing_symbol() {
  for (const auto& names : kNeeded) {
    if (std::none_of(names.begin(), names.end(), look_up)) return names.front();
  }
  return nullptr;
}

void* find_in_paddle(const char* symbol) {
  if (void* function = look_up(symbol)) return function;
  std::cerr << "tessalloc: error: " << symbol << " was called, but is not in " << library_path()
            << ". Does this process hold a second copy of Paddle?\n";
  std::abort();
}

// For the Python package. `library` is the libpaddle.so that is about to be loaded.
EXPORTED void tessalloc_paddle_attach(tessalloc_allocator* allocator, const char* library) {
  core = allocator;
  library_path() = library;
}
EXPORTED const char* tessalloc_paddle_missing_symbol() { return missing_symbol(); }
EXPORTED int tessalloc_paddle_is_serving() { return serving ? 1 : 0; }

}  // namespace tessalloc::paddle_ext
