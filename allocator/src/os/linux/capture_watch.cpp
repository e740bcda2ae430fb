#include "os/capture_watch.h"

#include <dlfcn.h>

#include <algorithm>

#include "os/library.h"
#include "os/linux/memory_search.h"
#include "os/preload/wrappers.h"
#include "os/relink.h"
#include "support/warning.h"

namespace tessalloc::os {
namespace {

constexpr const char* kProviders = "libcuda";  // the driver and the shared runtime, libcudart

bool needs_wrapper(const char* name) {
  const wrappers::Kind kind = wrappers::kind_of(name);
  return kind != wrappers::kOther && !wrappers::allocates(kind);
}

// cuGetProcAddress may give other addresses than the exported ones. Asking it wraps those too.
void wrap_every_version() {
  using Find = int (*)(const char*, void**, int, uint64_t);
  const auto find =
      reinterpret_cast<Find>(find_symbol_in_loaded("libcuda.so.1", "cuGetProcAddress"));
  for (const char* name :
       {"cuStreamBeginCapture", "cuStreamBeginCaptureToGraph", "cuGetProcAddress"}) {
    for (const int version : {11030, 12000, 12030, 13000}) {
      for (const uint64_t legacy_or_per_thread : {1U, 2U}) {
        void* found = nullptr;
        if (find) find(name, &found, version, legacy_or_per_thread);
      }
    }
  }
}

// A library that has looked one of them up already keeps an address that leads past the gate.
bool may_anyone_bypass_gate() {
  wrap_every_version();
  const auto [lowest, highest] = wrappers::span_of_originals();
  return may_hold_word(&wrappers::may_begin_capture, lowest, highest, kProviders);
}

CaptureWatch find_or_install_gate() {
  if (void* preloaded = dlsym(RTLD_DEFAULT, "tessalloc_capture_gate")) {
    return {reinterpret_cast<decltype(&tessalloc_capture_gate)>(preloaded)(), true};
  }
  const bool sees_all =
      relink({&needs_wrapper, &wrappers::wrapped, kProviders}) && !may_anyone_bypass_gate();
  if (!sees_all) {
    warn(
        "a library that started before Tessalloc could capture a CUDA graph unseen. So as not to "
        "break that, streams share memory and epochs release it only when the device is full. "
        "Call tessalloc.install() before other CUDA libraries start, or use `tessalloc run`.");
  }
  return {&wrappers::gate, sees_all};
}

}  // namespace

CaptureWatch watch_captures() {
  static const CaptureWatch watch = find_or_install_gate();
  return watch;
}

void serve_wrappers(MakeRoom make_room, ExplainIpc explain_ipc) {
  wrappers::explain_ipc = explain_ipc;
  if (void* attach = find_global_symbol("tessalloc_retry_with")) {
    reinterpret_cast<decltype(&tessalloc_retry_with)>(attach)(make_room, explain_ipc);
  }
}

}  // namespace tessalloc::os
