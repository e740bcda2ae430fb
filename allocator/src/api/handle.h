// The C API's opaque allocator, and how its functions find a device.
#pragma once

#include <sstream>

#include "allocator.h"
#include "api/boundary.h"

struct tessalloc_allocator : tessalloc::Allocator {
  using Allocator::Allocator;
};

namespace tessalloc {

inline Allocator& checked(tessalloc_allocator* allocator) {
  return required(allocator, "allocator");
}

[[noreturn, gnu::noinline]] inline void reject_pointer(void* pointer) {
  std::ostringstream text;
  text << "invalid device pointer: " << pointer << " is not the start of a live Tessalloc block";
  throw Error(TESSALLOC_INVALID_ARGUMENT, text.str());
}

// `owns(device, address)` acts on the block if the device has it, and says whether it has.
template <class Action>
bool find_owner(tessalloc_allocator* allocator, void* pointer, Action&& owns) {
  const auto address = reinterpret_cast<Address>(pointer);
  return checked(allocator).any_device([&](Device& device) { return owns(device, address); });
}

template <class Action>
void on_owner(tessalloc_allocator* allocator, void* pointer, Action&& owns) {
  if (!find_owner(allocator, pointer, owns)) reject_pointer(pointer);
}

// For what destructors call, which must do nothing in the child of a fork.
template <class Action>
tessalloc_status unless_abandoned(tessalloc_allocator* allocator, Action&& action) {
  return guarded([&] {
    if (!checked(allocator).is_abandoned()) action();
  });
}

template <class Action>
tessalloc_status if_open(tessalloc_allocator* allocator, int device, Action&& action) {
  return guarded([&] {
    if (Device* open = checked(allocator).device_if_open(device)) action(*open);
  });
}

}  // namespace tessalloc
