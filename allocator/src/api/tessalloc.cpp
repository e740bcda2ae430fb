#include "tessalloc/tessalloc.h"

#include <sstream>

#include "allocator.h"
#include "api/boundary.h"

using tessalloc::Address;
using tessalloc::Allocator;
using tessalloc::DeviceAllocator;
using tessalloc::guarded;
using tessalloc::required;

struct tessalloc_allocator : Allocator {
  using Allocator::Allocator;
};

namespace {

Allocator& checked(tessalloc_allocator* allocator) { return required(allocator, "allocator"); }

[[noreturn]] void reject_pointer(void* pointer) {
  std::ostringstream text;
  text << "invalid device pointer: " << pointer << " is not the start of a live Tessalloc block";
  throw tessalloc::Error(TESSALLOC_INVALID_ARGUMENT, text.str());
}

// `owns(device, address)` acts on the block if the device has it, and says whether it has.
template <class Action>
void on_owner(tessalloc_allocator* allocator, void* pointer, Action&& owns) {
  const auto address = reinterpret_cast<Address>(pointer);
  if (!checked(allocator).any_device(
          [&](DeviceAllocator& device) { return owns(device, address); })) {
    reject_pointer(pointer);
  }
}

}  // namespace

const char* tessalloc_version() { return TESSALLOC_VERSION; }

tessalloc_status tessalloc_create(const char* settings, tessalloc_allocator** out) {
  return guarded([&] {
    tessalloc_allocator*& created = required(out, "out");
    created = nullptr;
    created = new tessalloc_allocator(tessalloc::Settings::load(settings));
  });
}

void tessalloc_destroy(tessalloc_allocator* allocator) { delete allocator; }

tessalloc_status tessalloc_allocate(tessalloc_allocator* allocator, size_t bytes,
                                    tessalloc_stream stream, void** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    if (bytes == 0) return;
    *out =
        reinterpret_cast<void*>(checked(allocator).device(stream.device).allocate(bytes, stream));
  });
}

tessalloc_status tessalloc_free(tessalloc_allocator* allocator, void* pointer) {
  return guarded([&] {
    if (!pointer) return;
    on_owner(allocator, pointer,
             [](DeviceAllocator& device, Address at) { return device.free(at); });
  });
}

tessalloc_status tessalloc_record_stream(tessalloc_allocator* allocator, void* pointer,
                                         tessalloc_stream stream) {
  return guarded([&] {
    if (!pointer) return;
    tessalloc::Driver& driver = checked(allocator).driver(stream.device);
    on_owner(allocator, pointer, [&](DeviceAllocator& device, Address at) {
      return device.record_stream(at, driver, stream);
    });
  });
}

tessalloc_status tessalloc_block_size(tessalloc_allocator* allocator, void* pointer, size_t* out) {
  return guarded([&] {
    size_t& size = required(out, "out");
    on_owner(allocator, pointer, [&](DeviceAllocator& device, Address at) {
      size = device.block_size(at);
      return size != 0;
    });
  });
}

tessalloc_status tessalloc_empty_cache(tessalloc_allocator* allocator) {
  return guarded([&] {
    checked(allocator).any_device([](DeviceAllocator& device) {
      device.empty_cache();
      return false;
    });
  });
}

tessalloc_status tessalloc_set_limit(tessalloc_allocator* allocator, int device, size_t bytes) {
  return guarded([&] { checked(allocator).device(device).set_limit(bytes); });
}

tessalloc_status tessalloc_largest_available(tessalloc_allocator* allocator, int device,
                                             size_t* out) {
  return guarded(
      [&] { required(out, "out") = checked(allocator).device(device).largest_available(); });
}

tessalloc_status tessalloc_allow_peer(tessalloc_allocator* allocator, int device, int peer) {
  return guarded([&] {
    checked(allocator).device(peer);  // an unknown one would make every later mapping fail
    checked(allocator).device(device).allow_peer(peer);
  });
}

tessalloc_status tessalloc_get_stats(tessalloc_allocator* allocator, int device,
                                     tessalloc_stats* out, size_t out_size) {
  return guarded([&] {
    DeviceAllocator* open = checked(allocator).device_if_open(device);
    tessalloc::copy_stats(open ? open->stats() : tessalloc_stats{}, required(out, "out"), out_size);
  });
}

tessalloc_status tessalloc_reset_peaks(tessalloc_allocator* allocator, int device) {
  return guarded([&] {
    if (DeviceAllocator* open = checked(allocator).device_if_open(device)) open->reset_peaks();
  });
}

tessalloc_status tessalloc_reset_totals(tessalloc_allocator* allocator, int device) {
  return guarded([&] {
    if (DeviceAllocator* open = checked(allocator).device_if_open(device)) open->reset_totals();
  });
}

tessalloc_status tessalloc_parse_size(const char* text, size_t* out) {
  return guarded([&] { required(out, "out") = tessalloc::parse_size(&required(text, "text")); });
}
