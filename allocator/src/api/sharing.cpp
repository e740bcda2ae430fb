#include "tessalloc/sharing.h"

#include <cstring>

#include "api/handle.h"

using namespace tessalloc;

tessalloc_status tessalloc_export(tessalloc_allocator* allocator, void* pointer,
                                  tessalloc_ticket* ticket, size_t* offset) {
  return guarded([&] {
    required(ticket, "ticket");
    required(offset, "offset");
    on_owner(allocator, pointer, [&](Device& device, Address at) {
      const auto exported = device.access().export_block(at);
      if (!exported) return false;
      std::memcpy(ticket, &exported->ticket, sizeof *ticket);
      *offset = exported->offset;
      return true;
    });
  });
}

int tessalloc_is_ticket(const void* bytes, size_t size) {
  return bytes && size == sizeof(Ticket) &&
         std::memcmp(bytes, kTicketMagic.data(), kTicketMagic.size()) == 0;
}

tessalloc_status tessalloc_import(tessalloc_allocator* allocator, int device,
                                  const tessalloc_ticket* ticket, void** base) {
  return guarded([&] {
    required(base, "base") = nullptr;
    Ticket read;
    std::memcpy(static_cast<void*>(&read), &required(ticket, "ticket"), sizeof read);
    *base = reinterpret_cast<void*>(checked(allocator).device(device).access().open_import(read));
  });
}

tessalloc_status tessalloc_close_import(tessalloc_allocator* allocator, int device, void* base) {
  return unless_abandoned(allocator, [&] {
    allocator->device(device).access().close_import(reinterpret_cast<Address>(base));
  });
}

tessalloc_status tessalloc_stop_remapping(tessalloc_allocator* allocator) {
  return guarded([&] { checked(allocator).stop_remapping(); });
}
