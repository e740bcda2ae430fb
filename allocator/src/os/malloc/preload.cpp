// Tunes the jemalloc that `tessalloc run` preloads in place of the C library's malloc.
#define TESSALLOC_MALLCTL mallctl
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "jemalloc.h"

extern "C" {
const char* malloc_conf = TESSALLOC_JEMALLOC_TUNING;
}

namespace {

using namespace tessalloc::jemalloc;

bool wants_background_thread() {
  const char* users = std::getenv("MALLOC_CONF");  // NOLINT(concurrency-mt-unsafe)
  if (users && std::strstr(users, "background_thread:")) return read<bool>("opt.background_thread");
  // Every child inherits the preload, and some, such as sandboxes, must have one thread only.
  return dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr;
}

[[gnu::constructor]] void tune() {
  // 5.3.0 makes the first arena before it applies this option.
  if (const auto threshold = read<size_t>("opt.oversize_threshold")) {
    write("arena.0.oversize_threshold", threshold);
  }
  if (wants_background_thread()) keep_purging_in_background();
}

}  // namespace
