// Preloaded by `tessalloc run`. When the device refuses memory to some library, this has Tessalloc
// give idle pages back, and repeats the call.
//
// Every copy of the CUDA runtime, the static ones in NCCL and cuBLAS included, finds the driver by
// dlsym and cuGetProcAddress. So those two hand out wrappers, and a few exported names cover
// libraries that are linked against the calls directly. Every child process inherits this library,
// so it needs libc alone and does nothing until one of these names is used.
#include "retry.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace tessalloc {
namespace {

// Each wrapped function returns an int and takes at most five integers or pointers, so one
// signature serves them all, in all their versions.
using Word = uintptr_t;
using Function = int (*)(Word, Word, Word, Word, Word);
using Lookup = void* (*)(void*, const char*);

constexpr int kOutOfMemory = 2;  // in the driver and in the runtime
constexpr int kNotInitialised = 3;

enum Kind : uint8_t {
  kOther,
  kSized,       // (out, bytes, ...)
  kPitched,     // (out, pitch, width, height, ...)
  kHandle,      // (out, bytes, properties, flags)
  kEntryPoint,  // (name, out, ...)
};

struct Name {
  const char* stem;
  Kind kind;
};

constexpr std::array<Name, 11> kNames = {{{"cuMemAlloc", kSized},
                                          {"cuMemAllocAsync", kSized},
                                          {"cuMemAllocFromPoolAsync", kSized},
                                          {"cuMemAllocPitch", kPitched},
                                          {"cuMemCreate", kHandle},
                                          {"cuGetProcAddress", kEntryPoint},
                                          {"cudaMalloc", kSized},
                                          {"cudaMallocAsync", kSized},
                                          {"cudaMallocPitch", kPitched},
                                          {"cudaGetDriverEntryPoint", kEntryPoint},
                                          {"cudaGetDriverEntryPointByVersion", kEntryPoint}}};

// A name may end in _v2 or _ptsz.
Kind kind_of(const char* name) {
  if (name[0] != 'c' || name[1] != 'u') return kOther;
  for (const auto& [stem, kind] : kNames) {
    const size_t length = std::strlen(stem);
    if (std::strncmp(name, stem, length) == 0 && (!name[length] || name[length] == '_'))
      return kind;
  }
  return kOther;
}

std::atomic<MakeRoom> make_room{nullptr};

Lookup real_dlsym() {
  static std::atomic<void*> found{nullptr};
  // It moved from libdl to libc in 2.34. The others are the first versions on x86-64 and AArch64.
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
    if (!found) found = dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<Lookup>(found.load());
}

// A function as seen from the library that holds an address.
void* find_near(const void* address, const char* name) {
  Dl_info info;
  void* library =
      dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!library) return nullptr;
  void* found = real_dlsym()(library, name);
  dlclose(library);
  return found;
}

bool is_ours(const void* address) {
  Dl_info ours;
  Dl_info theirs;
  return dladdr(&make_room, &ours) && dladdr(address, &theirs) &&
         ours.dli_fbase == theirs.dli_fbase;
}

struct Target {
  void* function;
  Kind kind;
  bool of_runtime;
};

Target target_for(const char* name, void* function) {
  return {function, kind_of(name), std::strncmp(name, "cuda", 4) == 0};
}

void* wrapped(const char* name, void* function);

bool made_room_for(Kind kind, const std::array<Word, 5>& arguments) {
  const MakeRoom helper = make_room;
  if (!helper) return false;
  if (kind == kPitched) return helper(kCurrentDevice, arguments[2] * arguments[3]);
  if (kind == kSized) return helper(kCurrentDevice, arguments[1]);
  // CUmemAllocationProp starts with its type, its handle types, and its location's type and id.
  const auto* properties = reinterpret_cast<const int*>(arguments[2]);
  constexpr int kOnDevice = 1;
  return properties[2] == kOnDevice && helper(properties[3], arguments[1]);
}

int call(const Target& target, const std::array<Word, 5>& arguments) {
  if (!target.function) return kNotInitialised;
  const auto attempt = [&] {
    const auto& [a, b, c, d, e] = arguments;
    return reinterpret_cast<Function>(target.function)(a, b, c, d, e);
  };
  int result = attempt();
  if (target.kind == kEntryPoint) {
    const auto* name = reinterpret_cast<const char*>(arguments[0]);
    auto* out = reinterpret_cast<void**>(arguments[1]);
    if (result == 0 && name && out) *out = wrapped(name, *out);
    return result;
  }
  while (result == kOutOfMemory && made_room_for(target.kind, arguments)) {
    // The runtime remembers a failure, and would blame the next kernel launch for it.
    void* forget = target.of_runtime ? find_near(target.function, "cudaGetLastError") : nullptr;
    if (forget) reinterpret_cast<int (*)()>(forget)();
    result = attempt();
  }
  return result;
}

// A process may hold several runtimes, and each name several versions: so a slot for each function.
constexpr size_t kSlots = 128;

struct Slot {
  std::atomic<void*> function{nullptr};
  std::atomic<Kind> kind{kOther};
  std::atomic<bool> of_runtime{false};
};
std::array<Slot, kSlots> slots;

template <size_t kIndex>
int call_slot(Word a, Word b, Word c, Word d, Word e) {
  const Slot& slot = slots[kIndex];
  return call({slot.function, slot.kind, slot.of_runtime}, {a, b, c, d, e});
}

template <size_t... kIndices>
constexpr std::array<Function, kSlots> slot_functions(std::index_sequence<kIndices...>) {
  return {&call_slot<kIndices>...};
}
constexpr auto kSlotFunctions = slot_functions(std::make_index_sequence<kSlots>());

void* wrapped(const char* name, void* function) {
  const Target target = target_for(name, function);
  if (!function || target.kind == kOther || is_ours(function)) return function;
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

// What the caller would have been bound to without this library.
Target next_definition(const char* name, const void* caller) {
  void* function = real_dlsym()(RTLD_NEXT, name);
  if (!function) function = find_near(caller, name);  // Python loads libraries with local scope
  if (!function || is_ours(function)) {
    // The caller made a tail call, or found us by name.
    function = nullptr;
    for (const char* soname :
         {"libcuda.so.1", "libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"}) {
      void* library = function ? nullptr : dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
      if (!library) continue;
      function = real_dlsym()(library, name);
      dlclose(library);
    }
  }
  return target_for(name, function);
}

[[gnu::noinline]] void* look_up_and_wrap(void* library, const char* name) {
  void* function = real_dlsym()(library, name);
  return function ? wrapped(name, function) : nullptr;  // a failure keeps its dlerror
}

}  // namespace
}  // namespace tessalloc

using tessalloc::Word;

void tessalloc_retry_with(tessalloc::MakeRoom make_room) { tessalloc::make_room = make_room; }

EXPORTED void* dlsym(void* library, const char* name) noexcept {
  if (library != RTLD_DEFAULT && library != RTLD_NEXT &&
      tessalloc::kind_of(name) != tessalloc::kOther) {
    return tessalloc::look_up_and_wrap(library, name);
  }
  // This must be a tail call: RTLD_NEXT and RTLD_DEFAULT depend on who the caller is.
  return reinterpret_cast<void* (*)(void*, const char*) noexcept>(tessalloc::real_dlsym())(library,
                                                                                           name);
}

#define INTERPOSE(name)                                                                    \
  EXPORTED int name(Word a, Word b, Word c, Word d, Word e) {                              \
    return tessalloc::call(tessalloc::next_definition(#name, __builtin_return_address(0)), \
                           {a, b, c, d, e});                                               \
  }

INTERPOSE(cuGetProcAddress)
INTERPOSE(cuGetProcAddress_v2)
INTERPOSE(cuMemAlloc_v2)
INTERPOSE(cuMemAllocPitch_v2)
INTERPOSE(cuMemCreate)
INTERPOSE(cudaMalloc)
INTERPOSE(cudaMallocPitch)
