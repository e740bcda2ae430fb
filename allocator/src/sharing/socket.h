// Unix sockets that carry whole messages and file descriptors between processes of one user.
// Their names are abstract, so a killed process leaves nothing behind. A failure throws Error.
#pragma once

#include <chrono>
#include <cstddef>
#include <utility>
#include <vector>

#include "sharing/protocol.h"

namespace tessalloc {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  ~Descriptor();
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

Nonce random_nonce();

Descriptor listen_at(const Nonce& name);
// Refuses a peer of another user. `patience` bounds each later send and receive.
Descriptor accept_from(const Descriptor& listener, std::chrono::seconds patience);
Descriptor connect_to(const Nonce& name, std::chrono::seconds patience);

void send_message(const Descriptor& socket, const void* message, size_t size,
                  const std::vector<Descriptor>& descriptors);
// The message must have just this size.
std::vector<Descriptor> receive_message(const Descriptor& socket, void* message, size_t size);
void await_hang_up(const Descriptor& socket);

}  // namespace tessalloc
