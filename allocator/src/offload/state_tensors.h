// Note [Parked state]
// The program holds its optimizer's state, and may turn to it at any time without telling anyone.
// So the storage never lacks an address: while it is parked it points into pinned memory, which
// kernels reach over the bus. For the same reason no copy of it is left under way when the program
// goes on, since a write during the copy would be lost.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "offload/transport.h"

namespace tessalloc {

// The tensors of optimizers' state, and those of them that are parked on the host.
class StateTensors {
 public:
  StateTensors(DeviceBlocks& blocks, Transport& transport)
      : blocks_(blocks), transport_(transport) {}

  void add(const tessalloc_tensor& tensor);
  void forget(const void* name);
  // False if no parked tensor has the address.
  bool free_parked(Address address);

  size_t parked_bytes() const { return parked_bytes_; }
  size_t sent_bytes() const { return sent_bytes_; }
  // Counts until it has found `enough`.
  size_t movable_bytes(size_t enough);

  // Returns the bytes that it has freed on the device, which are at least `bytes` if it could.
  size_t park(size_t bytes);
  // `allocate` gives a block for a tensor, or 0 if it has to stay.
  void bring_back(const TensorHandle& tensor,
                  const std::function<Address(const Origin&)>& allocate);
  void free_leftovers();

 private:
  void retire(const TensorHandle& tensor, Address old, Address fresh);
  void free(Address address);

  DeviceBlocks& blocks_;
  Transport& transport_;
  std::map<uint64_t, TensorHandle> in_order_;
  std::unordered_map<const void*, uint64_t> numbers_;
  uint64_t count_ = 0;
  struct Parked {
    Shipment shipment;
    uint64_t captures;  // that had begun when it left. A later one may have kept its address
  };
  std::unordered_map<Address, Parked> parked_;  // by their address on the host
  // Earlier addresses of tensors that another thread took hold of just as they moved.
  std::multimap<const void*, Address> leftovers_;
  size_t parked_bytes_ = 0, sent_bytes_ = 0;
};

}  // namespace tessalloc
