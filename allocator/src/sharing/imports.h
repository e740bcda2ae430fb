#pragma once

#include <list>
#include <vector>

#include "backing/device_state.h"
#include "sharing/protocol.h"

namespace tessalloc {

// Other processes' pages, mapped for one device. They count as reserved only there.
// Guarded by the growth mutex.
class Imports {
 public:
  explicit Imports(DeviceState& state) : state_(state) {}
  ~Imports();
  Imports(const Imports&) = delete;
  Imports& operator=(const Imports&) = delete;

  Address open(const Ticket& ticket);
  void close(Address base);
  void allow_peer(int peer);

  // Unmaps what has been closed, behind a wait for the device. Not while a capture may be under
  // way.
  void unmap_closed();

 private:
  struct Import {
    Nonce secret;
    Address base;
    size_t size;
    size_t users = 0;
    size_t mapped = 0;
    std::vector<PageHandle> handles;
  };

  void fetch(const Ticket& ticket, Import& import);
  void undo(Import& import);

  DeviceState& state_;
  std::list<Import> imports_;
};

}  // namespace tessalloc
