#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "blocks/block.h"
#include "streams/stream.h"

namespace tessalloc {

struct Request {
  Pool pool;
  size_t size;
  Stream& stream;
  size_t limit;          // reserved bytes may not grow beyond this
  size_t allowance = 0;  // and up to this, growing is better than remapping
  bool urgent = false;   // is about to be refused, so that no search is too slow
  size_t keep_free = 0;  // of the device, for others
  bool may_unmap = true;
  bool may_borrow = true;

  // See Note [Marks and fences].
  bool can_use(const Mark& mark) const { return mark.stream == &stream || mark.finished(); }

  // Free blocks smaller than this are only worth a look as a last resort.
  size_t smallest_seed() const { return urgent ? 0 : std::min(size, 2 * kMiB) / 8; }
};

// Puts device memory behind the heaps. See Note [Two locks].
class Backing {
 public:
  virtual ~Backing() = default;

  // A taken block that is ready for the request's stream, or null. Throws on a driver failure.
  // Either way, what it took from the device in vain goes back on `abandon_request`.
  virtual Block* supply(const Request& request) = 0;
  virtual void abandon_request() = 0;

  // See Note [Spill]. As `supply`, with host-located pages of up to `budget` bytes in all. Throws,
  // with the reason, where it returns no block.
  virtual Block* spill(const Request& request, size_t budget) = 0;
  virtual void release_idle_spill() = 0;
  virtual size_t spilled_bytes_in_use() = 0;
  virtual void return_spilled(size_t limit) = 0;

  // The one call made inside the lock. See Note [Loans].
  virtual void repay_loans() = 0;

  // Gives back idle memory whose marks have finished: at least `bytes`, if there is that much.
  virtual void release_idle(size_t bytes) = 0;

  // Takes that much idle memory out of the heaps, for `release_idle` to find once its marks have
  // finished. In a heap it would merge with each later free, and so never be finished with.
  virtual void set_aside(size_t bytes) = 0;

  virtual size_t largest_available(size_t limit) = 0;
  // In which it takes memory from the device.
  virtual size_t unit(size_t limit) = 0;

  // Opens what is mapped now. DeviceState::accessors says who may use later mappings.
  virtual void allow_peer(int peer) = 0;

  // The handles under some taken addresses of a mapped segment.
  virtual std::vector<Extent> extents(const Segment& segment, Address begin, Address end) = 0;

  // Held from the device, but at no usable address.
  virtual size_t spare_bytes() = 0;
};

}  // namespace tessalloc
