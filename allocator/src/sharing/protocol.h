// Note [Tickets]
// A page crosses to another process as a file descriptor. The exporter hands those out over a Unix
// socket, which needs neither pidfd_getfd nor the right to trace, and keeps none open in between.
// It answers only its own user, and only for a ticket's random secret. A ticket lasts as long as a
// block that was exported with it. Such a block has a byte on each of its pages, so none is idle,
// and none can be lent or released.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "os/socket.h"
#include "tessalloc/sharing.h"

namespace tessalloc {

using os::Nonce;

// The first byte is above any version of PyTorch's own handles, so that it refuses these.
constexpr std::array<char, 8> kTicketMagic = {0x7f, 't', 'e', 's', 's', 'a', 'l', '1'};

struct Ticket {
  std::array<char, 8> magic = kTicketMagic;
  Nonce server = {};
  Nonce secret = {};
  uint64_t bytes = 0;
};
static_assert(sizeof(Ticket) == sizeof(tessalloc_ticket));

constexpr size_t kPagesPerReply = os::kMostDescriptors;

struct PageRequest {
  Nonce secret = {};
  uint64_t first_page = 0;
};

// Comes with one descriptor for each size that is not zero.
struct PageReply {
  std::array<uint64_t, kPagesPerReply> sizes = {};
  std::array<char, 200> error = {};
};

}  // namespace tessalloc
