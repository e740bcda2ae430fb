// One of the allocators that are compared, behind c10's interface. A process opens only one.
#pragma once

#include <c10/core/Allocator.h>

#include <memory>
#include <string>

namespace bench {

class Peer {
 public:
  virtual ~Peer() = default;
  // On the current stream. Throws if the request does not fit.
  virtual c10::DataPtr allocate(size_t bytes) = 0;
  virtual size_t peak_reserved() = 0;
};

// `limit` is what it may reserve, or 0 for the whole device. The caller has chosen among
// PyTorch's own with PYTORCH_ALLOC_CONF.
std::unique_ptr<Peer> open_peer(const std::string& name, size_t limit);
std::unique_ptr<Peer> open_rmm(size_t limit);

// Makes one of 64 streams current; 0 is the default one.
void use_stream(uint64_t number);

}  // namespace bench
