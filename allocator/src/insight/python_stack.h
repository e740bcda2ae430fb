// Note [Frames without the GIL]
// PyTorch lets go of the GIL before it allocates, and taking it back could deadlock: the caller may
// hold a lock that the GIL's holder wants. But only a thread itself changes its frames, they keep
// their code alive, and code and strings never change. So a thread can read its own stack with no
// lock, as faulthandler does, provided that it counts no references and keeps no pointers.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "tessalloc/origins.h"

namespace tessalloc {

// The calling thread's.
class PythonStack {
 public:
  explicit PythonStack(const tessalloc_interpreter& python) : python_(python) {}

  // Equal for two calls from the same place within the same module.
  uint64_t fingerprint() const;

  // `visit(text)` gets each frame from the innermost. Returns the innermost module's address, or 0.
  template <class Visit>
  uintptr_t describe(Visit&& visit) const {
    return walk([&](char* code, int offset) { visit(describe_frame(code, offset)); });
  }

 private:
  template <class T = char*>
  static T read(const void* base, int64_t offset) {
    T value;
    std::memcpy(&value, static_cast<const char*>(base) + offset, sizeof value);
    return value;
  }

  // From Python 3.14, the low bits of a reference in a frame are tags.
  static char* untagged(const char* reference) {
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(reference) & ~uintptr_t{3});
  }

  template <class Visit>
  uintptr_t walk(Visit&& visit) const {
    constexpr int kDeepest = 128;
    constexpr int64_t kTypeInObject = 8;
    const void* state = python_.thread_state();
    char* frame = state ? read(state, python_.frame_in_state) : nullptr;
    if (frame && python_.frame_in_cframe >= 0) frame = read(frame, python_.frame_in_cframe);
    char* module = nullptr;
    for (int depth = 0; frame && depth < kDeepest; ++depth) {
      char* code = untagged(read(frame, python_.code_in_frame));
      if (code && read(code, kTypeInObject) == python_.code_type) {
        if (code == python_.module_call && !module)
          module = untagged(read(frame, python_.locals_in_frame));
        visit(code, offset_in(frame, code));
      }
      frame = read(frame, python_.previous_in_frame);
    }
    return reinterpret_cast<uintptr_t>(module);
  }

  int offset_in(const char* frame, const char* code) const {
    if (python_.instructions_in_code == 0)
      return 2 * read<int>(frame, python_.instruction_in_frame);
    return static_cast<int>(read(frame, python_.instruction_in_frame) - code -
                            python_.instructions_in_code);
  }

  std::string describe_frame(char* code, int offset) const;
  std::string utf8(const char* string) const;

  const tessalloc_interpreter& python_;
};

}  // namespace tessalloc
