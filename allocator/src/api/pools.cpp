#include "tessalloc/pools.h"

#include "api/handle.h"

using namespace tessalloc;

namespace {

void check_name(tessalloc_pool pool) {
  if (pool.first == kForeignPool || same(pool, kOverflowPool))
    throw Error(TESSALLOC_INVALID_ARGUMENT, "that pool's name is reserved");
}

}  // namespace

tessalloc_status tessalloc_pool_retain(tessalloc_allocator* allocator, int device,
                                       tessalloc_pool pool, const tessalloc_source* source) {
  return guarded([&] {
    check_name(pool);
    checked(allocator).device(device).pools().retain(pool, source);
  });
}

tessalloc_status tessalloc_pool_release(tessalloc_allocator* allocator, int device,
                                        tessalloc_pool pool) {
  return unless_abandoned(allocator, [&] {
    check_name(pool);
    allocator->device(device).pools().release(pool);
  });
}

tessalloc_status tessalloc_trim_pools(tessalloc_allocator* allocator, int device) {
  return if_open(allocator, device, [](Device& open) { open.release().trim_pools(); });
}

tessalloc_status tessalloc_pool_set_option(tessalloc_allocator* allocator, int device,
                                           tessalloc_pool pool, tessalloc_pool_option option,
                                           int on) {
  return unless_abandoned(
      allocator, [&] { allocator->device(device).pools().set_option(pool, option, on != 0); });
}

tessalloc_status tessalloc_pool_open(tessalloc_allocator* allocator, tessalloc_pool pool,
                                     tessalloc_stream stream) {
  return guarded([&] { checked(allocator).device(stream.device).pools().open(pool, stream); });
}

tessalloc_status tessalloc_pool_close(tessalloc_allocator* allocator, int device,
                                      tessalloc_pool pool) {
  return unless_abandoned(allocator, [&] { allocator->device(device).pools().close(pool); });
}

tessalloc_status tessalloc_pool_allocate(tessalloc_allocator* allocator, tessalloc_pool pool,
                                         size_t bytes, tessalloc_stream stream, void* address,
                                         void** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    if (bytes == 0) return;
    Requests& requests = checked(allocator).device(stream.device).requests();
    const auto wanted = reinterpret_cast<Address>(address);
    *out = reinterpret_cast<void*>(wanted ? requests.allocate_at(pool, wanted, bytes, stream)
                                   : same(pool, kNoPool)
                                       ? requests.allocate(bytes, stream)
                                       : requests.allocate_in_pool(pool, bytes, stream));
  });
}

tessalloc_status tessalloc_list_pools(tessalloc_allocator* allocator, int device,
                                      void (*visit)(void*, const tessalloc_pool_info*),
                                      void* context) {
  return if_open(allocator, device, [&](Device& open) {
    for (const tessalloc_pool_info& pool : open.inspector().list_pools())
      required(visit, "visit")(context, &pool);
  });
}
