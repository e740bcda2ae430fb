// Stand-ins for the CUDA functions that allocate or share memory, begin or end a capture, or look
// another one up. They need libc alone. The preloaded library has one copy, and libtessalloc
// another for a process without it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "capture_gate.h"
#include "retry.h"

namespace tessalloc::wrappers {

// Each wrapped function returns an int and takes at most six integers or pointers, so one
// signature serves them all, in all their versions.
using Word = uintptr_t;
using Arguments = std::array<Word, 6>;

enum Kind : uint8_t {
  kOther,
  kSized,       // (out, bytes, ...)
  kPitched,     // (out, pitch, width, height, ...)
  kHandle,      // (out, bytes, properties, flags)
  kEntryPoint,  // (name, out, ...)
  kBeginCapture,
  kEndCapture,
  kDestroyStream,
  kIpcHandle,  // (out, address)
};

Kind kind_of(const char* name);
inline bool allocates(Kind kind) { return kind == kSized || kind == kPitched || kind == kHandle; }

// Of the functions that have been wrapped: their lowest and highest address, and whether this is
// one that begins a capture or could look one up that does.
std::array<Word, 2> span_of_originals();
bool may_begin_capture(Word original);

// A function that calls `function`, or `function` itself if its name needs no wrapper.
void* wrapped(const char* name, void* function);

// Does what that wrapper does.
int call(const char* name, void* function, const Arguments& arguments);

extern std::atomic<MakeRoom> make_room;
extern std::atomic<ExplainIpc> explain_ipc;
extern CaptureGate gate;

using Lookup = void* (*)(void*, const char*);
// The C library's own dlsym, past any that is preloaded.
Lookup libc_dlsym();
// A function as seen from the library that holds an address.
void* find_near(const void* address, const char* name);
bool in_same_library(const void* first, const void* second);

}  // namespace tessalloc::wrappers
