// The C API in PyTorch's terms.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessalloc/inspect.h"
#include "tessalloc/platform.h"
#include "tessalloc/pools.h"
#include "tessalloc/sharing.h"
#include "versions.h"

static_assert(TESSALLOC_HAS_SHIM, "this torch is too old for the shim");

namespace tessalloc::torch_ext {

namespace caching = c10::cuda::CUDACachingAllocator;

// 2.11 moved these out of the CUDA namespace.
TESSALLOC_BEFORE_2_11(using caching::AnnotationEntry;)
TESSALLOC_SINCE_2_11(using c10::CachingDeviceAllocator::AnnotationEntry;)

TESSALLOC_BEFORE_2_11(using PoolAllocator = caching::CUDAAllocator*;)
TESSALLOC_SINCE_2_11(using PoolAllocator = std::shared_ptr<caching::CUDAAllocator>;)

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
inline bool same(tessalloc_pool a, tessalloc_pool b) {
  return a.first == b.first && a.second == b.second;
}

// PyTorch counts its pools from 1, which leaves the top bits of a name to Note [Plain twins].
constexpr uint64_t kTwin = uint64_t{1} << 62;
constexpr uint64_t kEagerTwin = uint64_t{1} << 63;

inline bool is_twin(tessalloc_pool pool) { return pool.first >> 62 == 1; }
inline bool is_eager_twin(tessalloc_pool pool) { return pool.first == kEagerTwin; }
inline tessalloc_pool twin_of(tessalloc_pool pool) {
  return same(pool, {}) ? tessalloc_pool{kEagerTwin, 0}
                        : tessalloc_pool{pool.first | kTwin, pool.second};
}

// To PyTorch, a twin is the pool that it stands in for.
inline c10::MempoolId_t to_torch(tessalloc_pool pool) {
  if (is_eager_twin(pool)) return {0, 0};
  return {is_twin(pool) ? pool.first - kTwin : pool.first, pool.second};
}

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
    if (same(pool.pool, to_core(id))) return pool;
  }
  return std::nullopt;
}

// What the core has of one of PyTorch's private pools: itself, its twin, both or neither.
inline std::vector<tessalloc_pool> parts_of(int device, c10::MempoolId_t id) {
  std::vector<tessalloc_pool> parts;
  for (const tessalloc_pool_info& pool : pools_of(device)) {
    if (to_torch(pool.pool) == id) parts.push_back(pool.pool);
  }
  return parts;
}

inline void add_to(c10::CachingAllocator::Stat& sum, const c10::CachingAllocator::Stat& part) {
  sum.current += part.current;
  sum.peak += part.peak;
  sum.allocated += part.allocated;
  sum.freed += part.freed;
}

}  // namespace tessalloc::torch_ext
