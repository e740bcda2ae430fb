#include "plain_memory.h"

#include <c10/cuda/CUDAGuard.h>

#include "pool_source.h"

namespace tessalloc::torch_ext {
namespace {

// Covers a segment's rounding, and free bytes that share a page with live ones.
constexpr size_t kRoomToGrow = size_t{64} << 20;

struct EagerRequest {
  int device;
  size_t bytes;
  tessalloc_pool twin;
  bool is_user = true;

  void leave_twin() {
    if (std::exchange(is_user, false)) check(tessalloc_pool_release(core, device, twin));
  }
};
thread_local EagerRequest* eager_request = nullptr;

// The core calls the driver, which a library that hooks the runtime would not see.
// The result expires when the core has cleared the pool away.
std::weak_ptr<void> make_pool_on_runtime(int device, tessalloc_pool pool) {
  const auto index = std::make_shared<c10::DeviceIndex>(device);
  const auto take = [index](size_t bytes) -> void* {
    const c10::cuda::CUDAGuard guard(*index);
    void* segment = nullptr;
    const cudaError_t error = cudaMalloc(&segment, bytes);
    if (error == cudaErrorMemoryAllocation) return nullptr;
    C10_CUDA_CHECK(error);
    return segment;
  };
  const auto give_back = [index](void* segment) {
    const c10::cuda::CUDAGuard guard(*index);
    C10_CUDA_CHECK(cudaFree(segment));
  };
  PoolSource::retain_pool(device, pool, take, give_back);
  return index;
}

int64_t reserved_on(int device) { return stats_of(device).reserved_bytes[TESSALLOC_ALL].current; }

}  // namespace

// Its preloaded library exports this. In its other mode it is a MemPool's allocator like any other.
void PlainMemory::find_memory_saver() {
  in_saver_region_ =
      reinterpret_cast<bool (*)()>(tessalloc_find_symbol(nullptr, "tms_get_interesting_region"));
}

void PlainMemory::retain(int device, tessalloc_pool pool) {
  if (has_memory_saver() && !find_pool(device, {pool.first, pool.second})) {
    make_pool_on_runtime(device, pool);
    return;
  }
  check(tessalloc_pool_retain(core, device, pool, nullptr));
  check(tessalloc_pool_set_option(core, device, pool, TESSALLOC_POOL_PLAIN, 1));
}

void PlainMemory::needs_no_twin(int device, c10::MempoolId_t pool) {
  const std::lock_guard lock(pools_mutex_);
  stand_ins_[{device, pool}] = to_core(pool);
}

void PlainMemory::forget(int device, c10::MempoolId_t pool) {
  const std::lock_guard lock(pools_mutex_);
  const auto gone = stand_ins_.extract({device, pool});
  if (gone && is_twin(gone.mapped())) check(tessalloc_pool_release(core, device, gone.mapped()));
}

tessalloc_pool PlainMemory::stand_in_for(int device, tessalloc_pool pool) {
  const tessalloc_pool twin = twin_of(pool);
  if (is_eager_twin(twin)) return twin;
  std::unique_lock lock(pools_mutex_);
  const std::pair key(device, to_torch(pool));
  if (const auto found = stand_ins_.find(key); found != stand_ins_.end()) return found->second;
  lock.unlock();  // the core may wait, and a thread that holds the GIL may be about to forget a
                  // pool
  retain(device, twin);
  lock.lock();
  if (!stand_ins_.emplace(key, twin).second) check(tessalloc_pool_release(core, device, twin));
  return twin;
}

tessalloc_pool PlainMemory::part_holding(int device, tessalloc_pool pool, const void* address) {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  tessalloc_pool holder = pool;
  auto look = [&](const tessalloc_segment_info* segment) {
    const auto base = reinterpret_cast<uintptr_t>(segment->address);
    if (base <= wanted && wanted < base + segment->bytes) holder = segment->pool;
  };
  const tessalloc_snapshot_visitor visitor{&call_lambda<decltype(look)>, nullptr, &look};
  for (const tessalloc_pool part : parts_of(device, to_torch(pool))) {
    if (!same(part, pool)) check(tessalloc_snapshot(core, device, part, &visitor));
  }
  return holder;
}

tessalloc_pool PlainMemory::retain_eager(int device) {
  EagerTwin& twin = eager_[device];
  const tessalloc_pool name{kEagerTwin, twin.number};
  if (!has_memory_saver()) {
    retain(device, name);
    return name;
  }
  if (!twin.source.expired()) {
    check(tessalloc_pool_retain(core, device, name, nullptr));
    if (!twin.source.expired()) return name;
    // Another thread cleared it away just before, so this is a new pool that has no source.
    check(tessalloc_pool_release(core, device, name));
    ++twin.number;
  }
  twin.source = make_pool_on_runtime(device, {kEagerTwin, twin.number});
  return {kEagerTwin, twin.number};
}

tessalloc_status PlainMemory::allocate_eager(size_t bytes, tessalloc_stream stream, void* address,
                                             void** out) {
  const std::lock_guard lock(eager_mutex_);
  EagerRequest first{stream.device, bytes, retain_eager(stream.device)};
  eager_request = &first;
  tessalloc_status status = tessalloc_pool_allocate(core, first.twin, bytes, stream, address, out);
  eager_request = nullptr;
  const bool was_cut_short = !first.is_user;
  first.leave_twin();
  if (status == TESSALLOC_OK || !(was_cut_short || status == TESSALLOC_OUT_OF_MEMORY))
    return status;

  const int64_t before = reserved_on(stream.device);
  check(tessalloc_trim_pools(core, stream.device));
  if (!was_cut_short && reserved_on(stream.device) >= before) return status;
  EagerRequest second{stream.device, bytes, retain_eager(stream.device)};
  status = tessalloc_pool_allocate(core, second.twin, bytes, stream, address, out);
  second.leave_twin();
  return status;
}

// The twin's own idle segments may be what is in the way. Leaving it makes the core reject the
// request without counting or recording an OOM, and allocate_eager then trims and asks again.
void PlainMemory::before_growth() {
  if (!eager_request) return;
  size_t available = 0;
  check(tessalloc_largest_available(core, eager_request->device, &available));
  if (available < eager_request->bytes + kRoomToGrow) eager_request->leave_twin();
}

}  // namespace tessalloc::torch_ext
