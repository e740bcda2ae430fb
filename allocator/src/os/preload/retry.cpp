// Preloaded by `tessalloc run`. When the device refuses memory to some library, this has Tessalloc
// give idle pages back, and repeats the call. It also counts captures; see Note [Capture gate].
//
// Every copy of the CUDA runtime, the static ones in NCCL and cuBLAS included, finds the driver by
// dlsym and cuGetProcAddress. So those two hand out wrappers, and a few exported names cover
// libraries that are linked against the calls directly. Every child process inherits this library,
// so it needs libc alone and does nothing until one of these names is used.
#include "retry.h"

#include <dlfcn.h>

#include "wrappers.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

using namespace tessalloc::wrappers;

namespace {

// What the process would call without this library. A GPU quota, such as HAMi's, works by a
// preloaded dlsym of its own, which has no version for dlvsym to find.
Lookup next_dlsym() {
  static std::atomic<void*> found{nullptr};
  if (!found) found = libc_dlsym()(RTLD_NEXT, "dlsym");
  return reinterpret_cast<Lookup>(found.load());
}

// What the caller would have been bound to without this library.
void* next_definition(const char* name, const void* caller) {
  void* function = libc_dlsym()(RTLD_NEXT, name);
  if (!function) function = find_near(caller, name);  // Python loads libraries with local scope
  if (function && !in_same_library(function, &gate)) return function;
  // The caller made a tail call, or found us by name.
  for (const char* soname :
       {"libcuda.so.1", "libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"}) {
    void* library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) continue;
    function = libc_dlsym()(library, name);
    dlclose(library);
    if (function) return function;
  }
  return nullptr;
}

void* look_up_and_wrap(void* library, const char* name) {
  void* function = next_dlsym()(library, name);
  return function ? wrapped(name, function) : nullptr;  // a failure keeps its dlerror
}

}  // namespace

void tessalloc_retry_with(tessalloc::MakeRoom helper, tessalloc::ExplainIpc explain) {
  make_room = helper;
  explain_ipc = explain;
}

// AddressSanitizer refuses to start behind any preloaded library, in case that has a malloc. This
// one has none.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): ASan's name
EXPORTED const char* __asan_default_options() { return "verify_asan_link_order=0"; }

tessalloc::CaptureGate* tessalloc_capture_gate() { return &gate; }

extern "C" [[gnu::used]] Lookup tessalloc_lookup_for(void* library, const char* name) {
  const bool wraps = library != RTLD_DEFAULT && library != RTLD_NEXT && kind_of(name) != kOther;
  return wraps ? &look_up_and_wrap : next_dlsym();
}

// dlsym(library, name) is tessalloc_lookup_for(library, name)(library, name). The second call has
// to be a jump, since what RTLD_NEXT and RTLD_DEFAULT find depends on the return address. GCC
// before 15 cannot be made to promise that.
asm(R"(
  .pushsection .text
  .p2align 4
  .globl dlsym
  .type dlsym, %function
dlsym:
  .cfi_startproc
)"
#if defined(__x86_64__)
    R"(
  endbr64
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  call tessalloc_lookup_for
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  jmp *%rax
)"
#elif defined(__aarch64__)
    R"(
  hint 34  // bti c
  stp x0, x1, [sp, -32]!
  .cfi_adjust_cfa_offset 32
  str x30, [sp, 16]
  .cfi_rel_offset x30, 16
  bl tessalloc_lookup_for
  mov x16, x0
  ldr x30, [sp, 16]
  .cfi_restore x30
  ldp x0, x1, [sp], 32
  .cfi_adjust_cfa_offset -32
  br x16
)"
#else
#error "CUDA runs on x86-64 and AArch64, and so does this library"
#endif
    R"(
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");

#define INTERPOSE(name)                                                                          \
  EXPORTED int name(Word a, Word b, Word c, Word d, Word e, Word f) {                            \
    return call(#name, next_definition(#name, __builtin_return_address(0)), {a, b, c, d, e, f}); \
  }

INTERPOSE(cuGetProcAddress)
INTERPOSE(cuGetProcAddress_v2)
INTERPOSE(cuIpcGetMemHandle)
INTERPOSE(cuMemAlloc_v2)
INTERPOSE(cuMemAllocPitch_v2)
INTERPOSE(cuMemCreate)
INTERPOSE(cuStreamBeginCapture_v2)
INTERPOSE(cuStreamBeginCapture_v2_ptsz)
INTERPOSE(cuStreamBeginCaptureToCig)
INTERPOSE(cuStreamBeginCaptureToGraph)
INTERPOSE(cuStreamBeginCaptureToGraph_ptsz)
INTERPOSE(cuStreamBeginRecaptureToGraph)
INTERPOSE(cuStreamBeginRecaptureToGraph_ptsz)
INTERPOSE(cuStreamDestroy_v2)
INTERPOSE(cuStreamEndCapture)
INTERPOSE(cuStreamEndCapture_ptsz)
INTERPOSE(cudaIpcGetMemHandle)
INTERPOSE(cudaMalloc)
INTERPOSE(cudaMallocPitch)
INTERPOSE(cudaStreamBeginCapture)
INTERPOSE(cudaStreamBeginCaptureToGraph)
INTERPOSE(cudaStreamDestroy)
INTERPOSE(cudaStreamEndCapture)
