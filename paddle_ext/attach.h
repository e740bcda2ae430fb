// Note [Attaching to Paddle]
// Paddle has no way to plug a GPU allocator in, and some wheels link the CUDA runtime statically,
// so cudaMalloc cannot be replaced either. But its own functions are exported, and call each other
// through the dynamic linker. This library is loaded into the global scope just before Paddle, and
// so its definitions win. Each of them can call Paddle's.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "symbols.h"
#include "tessalloc/tessalloc.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Defines `name` in the place of one of Paddle's functions, which `paddles_name` then calls.
// A member function takes its object first.
#define REPLACE(symbol, Result, name, ...)                     \
  EXPORTED Result name(__VA_ARGS__) __asm__(symbol);           \
  static Original<Result(__VA_ARGS__)> paddles_##name(symbol); \
  Result name(__VA_ARGS__)

namespace tessalloc::paddle_ext {

// Never destroyed, because tensors are still freed while the process exits.
inline tessalloc_allocator* core = nullptr;

// Whether Paddle's cache has been taken out. Until then every replacement only passes the call on.
inline std::atomic<bool> serving{false};

// phi::Place, and its subclass GPUPlace. Some replacements take it by value, so paddle.py checks it
// against the wheel's own header before this library is loaded.
struct Place {
  int8_t device;
  int8_t type;
  size_t custom_type;
};
constexpr size_t kMostDevices = INT8_MAX + 1;

// One that the adapter cannot do without and this Paddle lacks, or null.
const char* missing_symbol();

// Aborts if there is none: then Paddle cannot have called its replacement.
void* find_in_paddle(const char* symbol);

template <class Signature>
class Original;

// Found at its first call, since Paddle is loaded later than this library.
template <class Result, class... Arguments>
class Original<Result(Arguments...)> {
 public:
  constexpr explicit Original(const char* symbol) noexcept : symbol_(symbol) {}

  Result operator()(Arguments... arguments) {
    void* function = function_.load(std::memory_order_relaxed);
    if (!function) function_ = function = find_in_paddle(symbol_);
    return reinterpret_cast<Result (*)(Arguments...)>(function)(
        static_cast<Arguments&&>(arguments)...);
  }

 private:
  const char* symbol_;
  std::atomic<void*> function_{nullptr};
};

}  // namespace tessalloc::paddle_ext
