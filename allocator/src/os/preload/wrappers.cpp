#include "wrappers.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace tessalloc::wrappers {

std::atomic<MakeRoom> make_room{nullptr};
std::atomic<ExplainIpc> explain_ipc{nullptr};
CaptureGate gate;

namespace {

using Function = int (*)(Word, Word, Word, Word, Word, Word);

// The driver and the runtime give these the same numbers.
constexpr int kOutOfMemory = 2;
constexpr int kNotInitialised = 3;
constexpr int kCaptureInvalidated = 901;
constexpr int kCaptureUnjoined = 904;
constexpr int kCaptureOnWrongThread = 908;

struct Name {
  const char* stem;
  Kind kind;
};

constexpr std::array<Name, 17> kNames = {{{"cuMemAlloc", kSized},
                                          {"cuIpcGetMemHandle", kIpcHandle},
                                          {"cudaIpcGetMemHandle", kIpcHandle},
                                          {"cuStreamDestroy", kDestroyStream},
                                          {"cudaStreamDestroy", kDestroyStream},
                                          {"cuMemAllocAsync", kSized},
                                          {"cuMemAllocFromPoolAsync", kSized},
                                          {"cuMemAllocPitch", kPitched},
                                          {"cuMemCreate", kHandle},
                                          {"cuGetProcAddress", kEntryPoint},
                                          {"cuStreamEndCapture", kEndCapture},
                                          {"cudaMalloc", kSized},
                                          {"cudaMallocAsync", kSized},
                                          {"cudaMallocPitch", kPitched},
                                          {"cudaGetDriverEntryPoint", kEntryPoint},
                                          {"cudaGetDriverEntryPointByVersion", kEntryPoint},
                                          {"cudaStreamEndCapture", kEndCapture}}};

// These have variants, such as ToGraph, that cuStreamEndCapture ends too.
constexpr std::array kBeginnings = {"cuStreamBeginCapture", "cuStreamBeginRecapture",
                                    "cudaStreamBeginCapture", "cudaStreamBeginRecapture"};

bool starts_with(const char* name, const char* stem) {
  return std::strncmp(name, stem, std::strlen(stem)) == 0;
}

struct Target {
  void* function;
  Kind kind;
  bool of_runtime;

  int operator()(const Arguments& arguments) const {
    const auto& [a, b, c, d, e, f] = arguments;
    return reinterpret_cast<Function>(function)(a, b, c, d, e, f);
  }
};

Target target_for(const char* name, void* function) {
  return {function, kind_of(name), starts_with(name, "cuda")};
}

bool made_room_for(Kind kind, const Arguments& arguments) {
  const MakeRoom helper = make_room;
  if (!helper) return false;
  if (kind == kPitched) return helper(kCurrentDevice, arguments[2] * arguments[3]);
  if (kind == kSized) return helper(kCurrentDevice, arguments[1]);
  // CUmemAllocationProp starts with its type, its handle types, and its location's type and id.
  const auto* properties = reinterpret_cast<const int*>(arguments[2]);
  constexpr int kOnDevice = 1;
  return properties[2] == kOnDevice && helper(properties[3], arguments[1]);
}

int allocate(const Target& target, const Arguments& arguments) {
  int result = target(arguments);
  while (result == kOutOfMemory && made_room_for(target.kind, arguments)) {
    // The runtime remembers a failure, and would blame the next kernel launch for it.
    void* forget = target.of_runtime ? find_near(target.function, "cudaGetLastError") : nullptr;
    if (forget) reinterpret_cast<int (*)()>(forget)();
    result = target(arguments);
  }
  return result;
}

int look_up(const Target& target, const Arguments& arguments) {
  const int result = target(arguments);
  const auto* name = reinterpret_cast<const char*>(arguments[0]);
  auto* out = reinterpret_cast<void**>(arguments[1]);
  if (result == 0 && name && out) *out = wrapped(name, *out);
  return result;
}

const void* stream_in(const Arguments& arguments) {
  return reinterpret_cast<const void*>(arguments[0]);
}

int begin_capture(const Target& target, const Arguments& arguments) {
  gate.enter();
  const int result = target(arguments);
  result == 0 ? gate.add_origin(stream_in(arguments)) : gate.leave();
  return result;
}

int end_capture(const Target& target, const Arguments& arguments) {
  const int result = target(arguments);
  // After any other failure, the stream is as it was.
  if (result == 0 || result == kCaptureInvalidated || result == kCaptureUnjoined ||
      result == kCaptureOnWrongThread) {
    gate.remove_origin(stream_in(arguments));
    gate.leave();
  }
  return result;
}

int destroy_stream(const Target& target, const Arguments& arguments) {
  // First, since the driver may give the handle to another thread's new stream at once.
  const bool was_capturing = gate.remove_origin(stream_in(arguments));
  const int result = target(arguments);
  if (was_capturing) result == 0 ? gate.leave() : gate.add_origin(stream_in(arguments));
  return result;
}

int share(const Target& target, const Arguments& arguments) {
  const int result = target(arguments);
  const ExplainIpc explain = explain_ipc;
  if (result != 0 && explain) explain(reinterpret_cast<void*>(arguments[1]));
  return result;
}

// The runtime's call makes the driver's, and the two count as one.
int outermost(int (*wrapper)(const Target&, const Arguments&), const Target& target,
              const Arguments& arguments) {
  thread_local bool is_nested = false;
  if (std::exchange(is_nested, true)) return target(arguments);
  const int result = wrapper(target, arguments);
  is_nested = false;
  return result;
}

int call(const Target& target, const Arguments& arguments) {
  if (!target.function) return kNotInitialised;
  switch (target.kind) {
    case kEntryPoint:
      return look_up(target, arguments);
    case kBeginCapture:
      return outermost(begin_capture, target, arguments);
    case kEndCapture:
      return outermost(end_capture, target, arguments);
    case kDestroyStream:
      return outermost(destroy_stream, target, arguments);
    case kIpcHandle:
      return outermost(share, target, arguments);
    default:
      return allocate(target, arguments);
  }
}

// A process may hold several runtimes, and each name several versions: so a slot for each function.
constexpr size_t kSlots = 192;

struct Slot {
  std::atomic<void*> function{nullptr};
  std::atomic<Kind> kind{kOther};
  std::atomic<bool> of_runtime{false};
};
std::array<Slot, kSlots> slots;

[[gnu::noinline]] int call_slot(const Slot& slot, const Arguments& arguments) {
  return call({slot.function, slot.kind, slot.of_runtime}, arguments);
}

template <size_t kIndex>
int slot_function(Word a, Word b, Word c, Word d, Word e, Word f) {
  return call_slot(slots[kIndex], {a, b, c, d, e, f});
}

template <size_t... kIndices>
constexpr std::array<Function, kSlots> slot_functions(std::index_sequence<kIndices...>) {
  return {&slot_function<kIndices>...};
}
constexpr auto kSlotFunctions = slot_functions(std::make_index_sequence<kSlots>());

}  // namespace

// A name may end in _v2 or _ptsz.
Kind kind_of(const char* name) {
  if (name[0] != 'c' || name[1] != 'u') return kOther;
  for (const auto& [stem, kind] : kNames) {
    const size_t length = std::strlen(stem);
    if (starts_with(name, stem) && (!name[length] || name[length] == '_')) return kind;
  }
  for (const char* stem : kBeginnings) {
    if (starts_with(name, stem)) return kBeginCapture;
  }
  return kOther;
}

void* wrapped(const char* name, void* function) {
  const Target target = target_for(name, function);
  if (!function || target.kind == kOther || in_same_library(function, &gate)) return function;
  for (size_t index = 0; index < kSlots; ++index) {
    void* occupant = nullptr;
    if (!slots[index].function.compare_exchange_strong(occupant, function) &&
        occupant != function) {
      continue;
    }
    slots[index].kind = target.kind;
    slots[index].of_runtime = target.of_runtime;
    return reinterpret_cast<void*>(kSlotFunctions[index]);
  }
  return function;
}

std::array<Word, 2> span_of_originals() {
  std::array<Word, 2> span = {UINTPTR_MAX, 0};
  for (const Slot& slot : slots) {
    const auto original = reinterpret_cast<Word>(slot.function.load());
    if (original) span = {std::min(span[0], original), std::max(span[1], original)};
  }
  return span;
}

bool may_begin_capture(Word original) {
  return std::any_of(slots.begin(), slots.end(), [&](const Slot& slot) {
    return reinterpret_cast<Word>(slot.function.load()) == original &&
           (slot.kind == kBeginCapture || slot.kind == kEntryPoint);
  });
}

int call(const char* name, void* function, const Arguments& arguments) {
  return call(target_for(name, function), arguments);
}

Lookup libc_dlsym() {
  static std::atomic<void*> found{nullptr};
  // It moved from libdl to libc in 2.34. The others are the first versions on x86-64 and AArch64.
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
    if (!found) found = dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<Lookup>(found.load());
}

void* find_near(const void* address, const char* name) {
  Dl_info info;
  void* library =
      dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!library) return nullptr;
  void* found = libc_dlsym()(library, name);
  dlclose(library);
  return found;
}

bool in_same_library(const void* first, const void* second) {
  Dl_info one;
  Dl_info other;
  return dladdr(first, &one) && dladdr(second, &other) && one.dli_fbase == other.dli_fbase;
}

}  // namespace tessalloc::wrappers
