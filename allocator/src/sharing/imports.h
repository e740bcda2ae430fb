#pragma once

#include <list>
#include <vector>

#include "mapping/mapper.h"
#include "sharing/protocol.h"

namespace tessalloc {

// Other processes' pages, mapped for one device. They count as reserved only in those processes.
class Imports {
 public:
  Imports(Driver& driver, Mapper& mapper, PendingWork& work)
      : driver_(driver), mapper_(mapper), work_(work) {}
  ~Imports();
  Imports(const Imports&) = delete;
  Imports& operator=(const Imports&) = delete;

  Address open(const Ticket& ticket) REQUIRES(growth_lock) EXCLUDES(block_lock);
  void close(Address base) REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Waits for the device and unmaps what has been closed, unless a capture may be under way.
  void unmap_closed() REQUIRES(growth_lock) EXCLUDES(block_lock);

 private:
  struct Import {
    Nonce secret;
    Address base;
    size_t size;
    size_t users = 0;
    std::vector<PageHandle> handles;  // until they are mapped, since a mapping keeps its page
  };

  void fetch(const Ticket& ticket, Import& import) REQUIRES(growth_lock) EXCLUDES(block_lock);
  void release_handles(Import& import);
  void undo(Import& import) REQUIRES(growth_lock) EXCLUDES(block_lock);

  Driver& driver_;
  Mapper& mapper_;
  PendingWork& work_;
  std::list<Import> imports_ GUARDED_BY(growth_lock);
};

}  // namespace tessalloc
