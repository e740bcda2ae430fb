// The C API in PyTorch's terms.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <optional>
#include <string>
#include <vector>

#include "tessalloc/inspect.h"
#include "tessalloc/pools.h"
#include "tessalloc/sharing.h"
#include "versions.h"

namespace tessalloc::torch_ext {

// Never destroyed once it has served, because tensors are still freed while the process exits.
inline tessalloc_allocator* core = nullptr;

[[noreturn]] inline void fail(tessalloc_status status, const std::string& message) {
  if (status == TESSALLOC_OUT_OF_MEMORY) C10_THROW_ERROR(OutOfMemoryError, message);
  C10_THROW_ERROR(Error, "Tessalloc: " + message);
}

[[noreturn, gnu::noinline]] inline void fail(tessalloc_status status) {
  fail(status, tessalloc_last_error());
}

inline void check(tessalloc_status status) {
  if (C10_UNLIKELY(status != TESSALLOC_OK)) fail(status);
}

// PyTorch never destroys the streams of its pools, whose ids are odd. The default stream's id is 0,
// and an external stream's is its handle (c10/cuda/CUDAStream.cpp, Note [StreamId assignment]).
inline tessalloc_stream describe(c10::cuda::CUDAStream stream) {
  const c10::StreamId id = stream.id();
  return {id == 0 ? nullptr : stream.stream(), stream.device_index(), static_cast<int>(id & 1)};
}

inline tessalloc_pool to_core(c10::MempoolId_t pool) { return {pool.first, pool.second}; }
inline c10::MempoolId_t to_torch(tessalloc_pool pool) { return {pool.first, pool.second}; }

inline tessalloc_location locate(void* pointer) {
  tessalloc_location location;
  check(tessalloc_locate(core, pointer, &location, sizeof location));
  return location;
}

inline tessalloc_stats stats_of(int device) {
  tessalloc_stats stats;
  check(tessalloc_get_stats(core, device, &stats, sizeof stats));
  return stats;
}

// Lets a lambda be the C API's callback, with its address as the context.
template <class Lambda, class Argument>
void call_lambda(void* lambda, Argument argument) {
  (*static_cast<Lambda*>(lambda))(argument);
}

inline std::vector<tessalloc_pool_info> pools_of(int device) {
  std::vector<tessalloc_pool_info> pools;
  auto add = [&](const tessalloc_pool_info* pool) { pools.push_back(*pool); };
  check(tessalloc_list_pools(core, device, &call_lambda<decltype(add)>, &add));
  return pools;
}

inline std::optional<tessalloc_pool_info> find_pool(int device, c10::MempoolId_t id) {
  for (const tessalloc_pool_info& pool : pools_of(device)) {
    if (to_torch(pool.pool) == id) return pool;
  }
  return std::nullopt;
}

}  // namespace tessalloc::torch_ext
