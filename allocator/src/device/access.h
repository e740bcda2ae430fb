#pragma once

#include <optional>

#include "device/release.h"

namespace tessalloc {

struct Exported {
  Ticket ticket;
  size_t offset;
};

// Opens a device's memory to other devices, processes and network cards, and maps that of others.
class Access {
 public:
  Access(Blocks& blocks, Backing& backing, Release& release, bool is_exportable)
      : blocks_(blocks), backing_(backing), release_(release), is_exportable_(is_exportable) {}

  void allow_peer(int peer) EXCLUDES(growth_lock, block_lock);
  bool is_mapped(Address address) EXCLUDES(growth_lock, block_lock);
  void stop_remapping() EXCLUDES(growth_lock, block_lock);

  // Nothing if no live block starts at the address.
  std::optional<Exported> export_block(Address address) EXCLUDES(growth_lock, block_lock);
  Address open_import(const Ticket& ticket) EXCLUDES(growth_lock, block_lock);
  void close_import(Address base) EXCLUDES(growth_lock, block_lock);

  // In the child of a fork, where the socket would take calls that nobody answers.
  void stop_listening() { backing_.exports.stop_listening(); }

 private:
  // Returns the block's size, or 0 if there is none.
  size_t mark_exported(Address address) EXCLUDES(block_lock);

  Blocks& blocks_;
  Backing& backing_;
  Release& release_;
  const bool is_exportable_;
};

}  // namespace tessalloc
