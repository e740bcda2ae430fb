#include "offload/state_tensors.h"

#include <utility>

namespace tessalloc {

void StateTensors::add(const tessalloc_tensor& tensor) {
  if (numbers_.try_emplace(tensor.name, ++count_).second) in_order_.emplace(count_, tensor);
}

void StateTensors::forget(const void* name) {
  if (const auto number = numbers_.extract(name)) in_order_.erase(number.mapped());
}

bool StateTensors::free_parked(Address address) {
  const auto parked = parked_.extract(address);
  if (!parked) return false;
  const Shipment& shipment = parked.mapped().shipment;
  transport_.discard(shipment.copy);
  blocks_.remove_away(shipment.origin.size);
  parked_bytes_ -= shipment.origin.size;
  return true;
}

size_t StateTensors::movable_bytes(size_t enough) {
  size_t found = 0;
  for (auto at = in_order_.begin(); at != in_order_.end() && found < enough; ++at) {
    const Address block = at->second.idle_address();
    const auto origin = block ? blocks_.origin_of_held(block) : std::nullopt;
    found += origin ? origin->size : 0;
  }
  return found;
}

size_t StateTensors::park(size_t bytes) {
  size_t freed = 0;
  for (auto at = in_order_.begin(); at != in_order_.end() && freed < bytes; ++at) {
    const TensorHandle& tensor = at->second;
    const Address block = tensor.idle_address();
    const uint64_t captures = blocks_.captures().ever_seen();
    auto origin = block ? blocks_.origin_of_held(block) : std::nullopt;
    if (!origin) continue;
    if (!transport_.courier().follow_all_work(true)) break;
    Shipment shipment = transport_.send(block, std::move(*origin), true);
    const size_t size = shipment.origin.size;
    sent_bytes_ += size;
    const bool has_arrived = succeeds([&] { transport_.wait_for(shipment); });
    if (!has_arrived || tensor.idle_address() != block ||
        blocks_.captures().ever_seen() != captures) {
      transport_.stop_waiting(shipment);
      transport_.discard(shipment.copy);
      if (transport_.courier().is_stuck()) throw StuckDevice();
      continue;
    }
    const Address on_host = shipment.copy.front().address;
    parked_.emplace(on_host, Parked{std::move(shipment), captures});
    tensor.set_address(on_host, true);
    retire(tensor, block, on_host);
    blocks_.add_away(size);
    parked_bytes_ += size;
    freed += size;
  }
  return freed;
}

void StateTensors::bring_back(const TensorHandle& tensor,
                              const std::function<Address(const Origin&)>& allocate) {
  const Address on_host = tensor.idle_address();
  const auto parked = parked_.find(on_host);
  const auto may_be_in_graph = [&] {
    return parked->second.captures != blocks_.captures().ever_seen();
  };
  if (parked == parked_.end() || may_be_in_graph()) return;
  Shipment& shipment = parked->second.shipment;
  const Address block = allocate(shipment.origin);
  if (!block) return;
  bool is_ordered = false;
  succeeds([&] { is_ordered = transport_.courier().follow_all_work(true); });
  if (!is_ordered) return blocks_.free_behind_all_work(block);
  transport_.fetch(shipment, block);
  if (!succeeds([&] { transport_.wait_for(shipment); }) || tensor.idle_address() != on_host ||
      may_be_in_graph()) {
    transport_.stop_waiting(shipment);
    return blocks_.free_behind_all_work(block);
  }
  blocks_.restore(block, shipment.origin);
  tensor.set_address(block, false);
  retire(tensor, on_host, block);
}

// A thread that has taken hold of the tensor since the last check may have read the old address.
void StateTensors::retire(const TensorHandle& tensor, Address old, Address fresh) {
  if (tensor.idle_address() == fresh) return free(old);
  leftovers_.emplace(tensor.name(), old);
}

void StateTensors::free(Address address) {
  if (!free_parked(address)) blocks_.free_behind_all_work(address);
}

void StateTensors::free_leftovers() {
  for (auto at = leftovers_.begin(); at != leftovers_.end();) {
    const auto number = numbers_.find(at->first);
    if (number != numbers_.end() && !in_order_.at(number->second).idle_address()) {
      ++at;
      continue;
    }
    free(at->second);
    at = leftovers_.erase(at);
  }
}

}  // namespace tessalloc
