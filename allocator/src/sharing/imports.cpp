#include "sharing/imports.h"

#include <algorithm>
#include <string>

#include "os/socket.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// The exporter may be stopped, or busy with other importers.
constexpr std::chrono::seconds kPatienceWithExporter{60};

std::vector<os::Descriptor> ask(const Ticket& ticket, size_t first_page, PageReply& reply) {
  std::vector<os::Descriptor> descriptors;
  try {
    const os::Descriptor connection = os::connect_to(ticket.server, kPatienceWithExporter);
    const PageRequest request{ticket.secret, first_page};
    os::send_message(connection, &request, sizeof request, {});
    descriptors = os::receive_message(connection, &reply, sizeof reply);
    os::await_hang_up(connection);  // by then it has closed its copies, which would keep the pages
  } catch (const Error& error) {
    throw Error(error.status(),
                std::string("cannot reach the process that shared this memory (") + error.what() +
                    "). It must still be running, as the same user, on this machine and in this "
                    "network namespace");
  }
  reply.error.back() = '\0';
  if (!descriptors.empty()) return descriptors;
  throw Error(TESSALLOC_INVALID_ARGUMENT,
              std::string("the process that shared this memory cannot hand it over: ") +
                  (reply.error[0] ? reply.error.data() : "the ticket is damaged"));
}

}  // namespace

Imports::~Imports() {
  for (Import& import : imports_) succeeds([&] { release_handles(import); });
}

Address Imports::open(const Ticket& ticket) {
  if (ticket.magic != kTicketMagic || ticket.bytes == 0 || ticket.bytes > kLargestSize) {
    throw Error(TESSALLOC_INVALID_ARGUMENT, "this is not a Tessalloc ticket");
  }
  for (Import& import : imports_) {
    if (import.users == 0 || import.secret != ticket.secret) continue;
    ++import.users;
    return import.base;
  }
  const Address base = mapper_.reserve(ticket.bytes, ticket.bytes, 1).base;
  Import& import = imports_.emplace_back(Import{ticket.secret, base, ticket.bytes, 0, {}});
  try {
    fetch(ticket, import);
  } catch (...) {
    if (succeeds([&]() REQUIRES(growth_lock) { undo(import); })) imports_.pop_back();
    throw;
  }
  import.users = 1;
  return base;
}

void Imports::fetch(const Ticket& ticket, Import& import) {
  size_t pages = 0;
  for (size_t offset = 0; offset < import.size;) {
    PageReply reply;
    const std::vector<os::Descriptor> descriptors = ask(ticket, pages, reply);
    std::vector<Extent> extents;
    for (size_t i = 0; i < descriptors.size(); offset += reply.sizes[i++], ++pages) {
      if (reply.sizes[i] == 0 || reply.sizes[i] > import.size - offset) {
        throw Error(TESSALLOC_INVALID_ARGUMENT, "the ticket is damaged");
      }
      import.handles.push_back(driver_.import_page(descriptors[i].number()));
      extents.push_back({import.base + offset, reply.sizes[i], import.handles.back()});
    }
    mapper_.map(extents, nullptr);
    release_handles(import);
  }
}

void Imports::close(Address base) {
  const auto found = std::find_if(imports_.begin(), imports_.end(), [&](const Import& import) {
    return import.base == base && import.users > 0;
  });
  if (found == imports_.end()) throw Error(TESSALLOC_INVALID_ARGUMENT, "no import starts there");
  if (--found->users == 0) unmap_closed();
}

void Imports::unmap_closed() {
  const auto is_closed = [](const Import& import) { return import.users == 0; };
  if (std::none_of(imports_.begin(), imports_.end(), is_closed)) return;
  // Any stream may have used it, and no record says which.
  if (!work_.drain()) return;
  imports_.remove_if([&](Import& import) {
    return is_closed(import) && succeeds([&]() REQUIRES(growth_lock) { undo(import); });
  });
}

void Imports::release_handles(Import& import) {
  for (; !import.handles.empty(); import.handles.pop_back())
    driver_.release_page(import.handles.back());
}

void Imports::undo(Import& import) {
  std::vector<Address> mapped;
  for (const Extent& extent : mapper_.extents(import.base, import.base + import.size)) {
    mapped.push_back(extent.address);
  }
  mapper_.unmap(mapped, nullptr);
  release_handles(import);
  mapper_.free_addresses(import.base);
}

}  // namespace tessalloc
