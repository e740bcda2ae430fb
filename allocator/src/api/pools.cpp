#include "tessalloc/pools.h"

#include "api/handle.h"
#include "device/release.h"
#include "device/requests.h"
#include "device/snapshot.h"

using namespace tessalloc;

namespace {

void check_name(tessalloc_pool pool) {
  if (same(pool, kStrayPool))
    throw Error(TESSALLOC_INVALID_ARGUMENT, "that pool's name is reserved");
}

}  // namespace

tessalloc_status tessalloc_pool_retain(tessalloc_allocator* allocator, int device,
                                       tessalloc_pool pool, const tessalloc_source* source) {
  return guarded([&] {
    check_name(pool);
    Device& open = checked(allocator).device(device);
    const Growing growing(open);
    if (!open.pools.find(pool)) clear_way_for_pool(open);
    open.pools.retain(pool, source);
  });
}

tessalloc_status tessalloc_pool_release(tessalloc_allocator* allocator, int device,
                                        tessalloc_pool pool) {
  return unless_abandoned(allocator, [&] {
    check_name(pool);
    Device& open = allocator->device(device);
    const std::lock_guard lock(open.lock);
    open.pools.release(pool);
  });
}

tessalloc_status tessalloc_trim_pools(tessalloc_allocator* allocator, int device) {
  return if_open(allocator, device, trim_pools);
}

tessalloc_status tessalloc_pool_set_option(tessalloc_allocator* allocator, int device,
                                           tessalloc_pool pool, tessalloc_pool_option option,
                                           int on) {
  return unless_abandoned(allocator, [&] {
    Device& open = allocator->device(device);
    const Growing growing(open);
    const std::lock_guard lock(open.lock);
    open.pools.in_use(pool).set(option, on != 0);
  });
}

tessalloc_status tessalloc_pool_open(tessalloc_allocator* allocator, tessalloc_pool pool,
                                     tessalloc_stream stream) {
  return guarded([&] {
    Device& open = checked(allocator).device(stream.device);
    const Growing growing(open);  // so that no other thread is about to synchronise
    const std::lock_guard lock(open.lock);
    open.pools.open(pool, open.streams.get(open.driver, stream));
  });
}

tessalloc_status tessalloc_pool_close(tessalloc_allocator* allocator, int device,
                                      tessalloc_pool pool) {
  return unless_abandoned(allocator, [&] {
    Device& open = allocator->device(device);
    const std::lock_guard lock(open.lock);
    open.pools.close(pool);
  });
}

tessalloc_status tessalloc_pool_allocate(tessalloc_allocator* allocator, tessalloc_pool pool,
                                         size_t bytes, tessalloc_stream stream, void* address,
                                         void** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    if (bytes == 0) return;
    Device& device = checked(allocator).device(stream.device);
    const auto wanted = reinterpret_cast<Address>(address);
    *out = reinterpret_cast<void*>(wanted ? allocate_at(device, pool, wanted, bytes, stream)
                                   : same(pool, kNoPool)
                                       ? allocate(device, bytes, stream)
                                       : allocate_in_pool(device, pool, bytes, stream));
  });
}

tessalloc_status tessalloc_list_pools(tessalloc_allocator* allocator, int device,
                                      void (*visit)(void*, const tessalloc_pool_info*),
                                      void* context) {
  return if_open(allocator, device, [&](Device& open) {
    for (const tessalloc_pool_info& pool : list_pools(open))
      required(visit, "visit")(context, &pool);
  });
}
