#include "sharing/imports.h"

#include <algorithm>
#include <string>

#include "sharing/socket.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// The exporter may be stopped, or busy with other importers.
constexpr std::chrono::seconds kPatience{60};

std::vector<Descriptor> ask(const Ticket& ticket, size_t first_page, PageReply& reply) {
  std::vector<Descriptor> descriptors;
  try {
    const Descriptor connection = connect_to(ticket.server, kPatience);
    const PageRequest request{ticket.secret, first_page};
    send_message(connection, &request, sizeof request, {});
    descriptors = receive_message(connection, &reply, sizeof reply);
    await_hang_up(connection);  // by then it has closed its copies, which would keep the pages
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
  for (Import& import : imports_) succeeds([&] { undo(import); });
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
  const Address base = state_.driver.reserve_addresses(ticket.bytes);
  Import& import = imports_.emplace_back(Import{ticket.secret, base, ticket.bytes, 0, 0, {}});
  try {
    fetch(ticket, import);
  } catch (...) {
    if (succeeds([&] { undo(import); })) imports_.pop_back();
    throw;
  }
  import.users = 1;
  return base;
}

void Imports::fetch(const Ticket& ticket, Import& import) {
  for (size_t pages = 0; import.mapped < import.size;) {
    PageReply reply;
    const std::vector<Descriptor> descriptors = ask(ticket, pages, reply);
    for (size_t i = 0; i < descriptors.size(); ++i, ++pages) {
      if (reply.sizes[i] == 0 || reply.sizes[i] > import.size - import.mapped) {
        throw Error(TESSALLOC_INVALID_ARGUMENT, "the ticket is damaged");
      }
      import.handles.push_back(state_.driver.import_page(descriptors[i].number()));
      state_.driver.map(import.base + import.mapped, reply.sizes[i], import.handles.back());
      import.mapped += reply.sizes[i];
      state_.driver.release_page(import.handles.back());  // the mapping keeps the page
      import.handles.pop_back();
    }
  }
  state_.driver.grant_access(import.base, import.size, state_.accessors);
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
  if (!state_.drain()) return;
  imports_.remove_if(
      [&](Import& import) { return is_closed(import) && succeeds([&] { undo(import); }); });
}

void Imports::undo(Import& import) {
  if (import.mapped > 0) state_.driver.unmap(import.base, import.mapped);
  import.mapped = 0;
  for (; !import.handles.empty(); import.handles.pop_back()) {
    state_.driver.release_page(import.handles.back());
  }
  state_.driver.free_addresses(import.base, import.size);
}

void Imports::allow_peer(int peer) {
  for (const Import& import : imports_) {
    if (import.users > 0) state_.driver.grant_access(import.base, import.size, {peer});
  }
}

}  // namespace tessalloc
