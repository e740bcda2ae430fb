#include "device/out_of_memory.h"

#include <sstream>

#include "support/error.h"

namespace tessalloc {

void throw_out_of_memory(Device& device, size_t bytes, const std::string& cause) {
  std::unique_lock lock(device.lock);
  ++device.tallies.ooms;
  const size_t reserved = device.reserved_bytes.current();
  const size_t allocated = device.ledger.allocated_bytes();
  size_t in_pools = 0;
  device.pools.for_each([&](PrivatePool& pool) { in_pools += pool.reserved().current(); });
  lock.unlock();

  const size_t total = device.traits.total_bytes;
  const size_t available = device.driver.available_bytes();
  // Tools match on PyTorch's wording of the first sentences.
  std::ostringstream text;
  text << "CUDA out of memory. Tried to allocate " << format_size(bytes) << ". GPU "
       << device.device << " has a total capacity of " << format_size(total) << " of which "
       << format_size(available) << " is free. ";
  if (const size_t limit = device.limit; limit < total) text << format_size(limit) << " allowed; ";
  text << "Tessalloc holds " << format_size(reserved) << ", of which " << format_size(allocated)
       << " is allocated. ";
  if (in_pools > 0)
    text << "Private pools (CUDA graphs, MemPool) keep " << format_size(in_pools) << ". ";
  text << format_size(saturating_sub(total, available + reserved))
       << " is held by the CUDA context, other libraries or other processes.";
  if (!cause.empty()) text << ' ' << cause << '.';
  throw Error(TESSALLOC_OUT_OF_MEMORY, text.str());
}

}  // namespace tessalloc
