#include "tessalloc/tessalloc.h"

#include "api/handle.h"
#include "device/access.h"
#include "device/release.h"
#include "device/requests.h"
#include "device/snapshot.h"

using namespace tessalloc;

namespace {

template <class Action>
void for_each_gauge(Device& device, Action&& action) {
  device.ledger.for_each_gauge(action);
  device.pools.for_each([&](PrivatePool& pool) { action(pool.reserved()); });
}

}  // namespace

const char* tessalloc_version() { return TESSALLOC_VERSION; }

tessalloc_status tessalloc_create(const char* settings, tessalloc_allocator** out) {
  return guarded([&] {
    tessalloc_allocator*& created = required(out, "out");
    created = nullptr;
    created = new tessalloc_allocator(Settings::load(settings));
  });
}

void tessalloc_destroy(tessalloc_allocator* allocator) {
  if (allocator && !allocator->is_abandoned()) delete allocator;
}

tessalloc_status tessalloc_allocate(tessalloc_allocator* allocator, size_t bytes,
                                    tessalloc_stream stream, void** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    if (bytes == 0) return;
    *out =
        reinterpret_cast<void*>(allocate(checked(allocator).device(stream.device), bytes, stream));
  });
}

tessalloc_status tessalloc_free(tessalloc_allocator* allocator, void* pointer) {
  return guarded([&] {
    if (!pointer || find_owner(allocator, pointer, deallocate)) return;
    if (!allocator->is_abandoned()) reject_pointer(pointer);
  });
}

tessalloc_status tessalloc_record_stream(tessalloc_allocator* allocator, void* pointer,
                                         tessalloc_stream stream) {
  if (!pointer) return TESSALLOC_OK;
  return unless_abandoned(allocator, [&] {
    Driver& driver = allocator->driver(stream.device);
    on_owner(allocator, pointer,
             [&](Device& device, Address at) { return record_stream(device, at, driver, stream); });
  });
}

tessalloc_status tessalloc_block_size(tessalloc_allocator* allocator, void* pointer, size_t* out) {
  return guarded([&] {
    size_t& size = required(out, "out");
    on_owner(allocator, pointer, [&](Device& device, Address at) {
      size = locate(device, at).value_or(tessalloc_location{}).bytes;
      return size != 0;
    });
  });
}

tessalloc_status tessalloc_empty_cache(tessalloc_allocator* allocator) {
  return guarded([&] {
    checked(allocator).any_device([](Device& device) {
      empty_cache(device);
      return false;
    });
  });
}

tessalloc_status tessalloc_set_limit(tessalloc_allocator* allocator, int device, size_t bytes) {
  return guarded([&] { checked(allocator).set_limit(device, bytes); });
}

tessalloc_status tessalloc_largest_available(tessalloc_allocator* allocator, int device,
                                             size_t* out) {
  return guarded([&] {
    Device& open = checked(allocator).device(device);
    const Growing growing(open);
    required(out, "out") = open.backing->largest_available(open.limit);
  });
}

tessalloc_status tessalloc_allow_peer(tessalloc_allocator* allocator, int device, int peer) {
  return guarded([&] {
    checked(allocator).device(peer);  // an unknown one would make every later mapping fail
    allow_peer(allocator->device(device), peer);
  });
}

tessalloc_status tessalloc_get_stats(tessalloc_allocator* allocator, int device,
                                     tessalloc_stats* out, size_t out_size) {
  return guarded([&] {
    Device* open = checked(allocator).device_if_open(device);
    copy_out(open ? open->stats() : tessalloc_stats{}, required(out, "out"), out_size);
  });
}

tessalloc_status tessalloc_reset_peaks(tessalloc_allocator* allocator, int device) {
  return if_open(allocator, device, [](Device& open) {
    const std::lock_guard lock(open.lock);
    for_each_gauge(open, [](Gauge& gauge) { gauge.reset_peak(); });
  });
}

tessalloc_status tessalloc_reset_totals(tessalloc_allocator* allocator, int device) {
  return if_open(allocator, device, [](Device& open) {
    const std::lock_guard lock(open.lock);
    for_each_gauge(open, [](Gauge& gauge) { gauge.reset_totals(); });
    open.tallies = {};
  });
}

tessalloc_status tessalloc_parse_size(const char* text, size_t* out) {
  return guarded([&] { required(out, "out") = parse_size(&required(text, "text")); });
}
