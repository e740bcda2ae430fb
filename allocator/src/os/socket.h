// Unix sockets that carry whole messages and file descriptors between processes of one user.
// Their names are abstract, so a killed process leaves nothing behind. A failure throws Error.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "os/descriptor.h"

namespace tessalloc::os {

// In one message. That is few enough for a process that is near its limit of open files.
constexpr size_t kMostDescriptors = 16;

using Nonce = std::array<uint8_t, 16>;
Nonce random_nonce();

// Lets one thread end another's wait for a connection.
class StopSignal {
 public:
  StopSignal();
  void raise() const;
  // Returns once someone may have connected to `listener`, or with false once this is raised.
  bool wait_for_call(const Descriptor& listener) const;

 private:
  Descriptor event_;
};

Descriptor listen_at(const Nonce& name);
// Refuses a peer of another user. `patience` bounds each later send and receive.
Descriptor accept_from(const Descriptor& listener, std::chrono::seconds patience);
Descriptor connect_to(const Nonce& name, std::chrono::seconds patience);

void send_message(const Descriptor& socket, const void* message, size_t size,
                  const std::vector<Descriptor>& descriptors);
// The message must have just this size.
std::vector<Descriptor> receive_message(const Descriptor& socket, void* message, size_t size);
void await_hang_up(const Descriptor& socket);

}  // namespace tessalloc::os
