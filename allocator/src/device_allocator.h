#pragma once

#include <atomic>
#include <limits>
#include <memory>
#include <mutex>

#include "backing/backing.h"
#include "backing/device_state.h"
#include "blocks/arenas.h"
#include "blocks/deferred_frees.h"
#include "settings.h"
#include "support/address_map.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

// The allocator of one device. See Note [Two locks].
class DeviceAllocator {
 public:
  DeviceAllocator(int device, Driver& driver, const Settings& settings);

  bool has_virtual_memory() const { return state_.traits.granularity != 0; }

  // `bytes` is not zero.
  Address allocate(size_t bytes, tessalloc_stream stream);

  // These three return false or 0 if no live block starts at the address.
  bool free(Address address);
  bool record_stream(Address address, Driver& streams_driver, tessalloc_stream stream);
  size_t block_size(Address address);

  void empty_cache();
  void set_limit(size_t bytes);
  size_t largest_available();
  void allow_peer(int peer);

  tessalloc_stats stats();
  void reset_peaks();
  void reset_totals();

 private:
  // Called inside the lock.
  Block* take_cached(size_t size, Stream& stream);
  Block* renew_or_repay_loans(size_t size, Stream& stream);
  Address hand_out(Block* block, size_t bytes);
  void recycle(Block* block);
  void recycle_finished();
  template <class Action>
  void for_each_gauge(Action&& action);

  // Called outside it.
  Address allocate_uncached(size_t bytes, Stream& stream);
  Block* escalate(Request request);
  Block* take_any_gap(size_t size, Stream& stream);
  bool could_ever_fit(const Request& request);
  bool adopt_deferred(const Request& request);
  [[noreturn]] void throw_out_of_memory(size_t bytes, const std::string& cause);

  DeviceState state_;
  AddressMap<Block> live_;
  Arenas arenas_{state_.heaps[kSmallPool]};
  DeferredFrees deferred_;
  Gauge allocated_blocks_, allocated_bytes_, active_blocks_, active_bytes_, requested_bytes_;
  size_t peak_since_flush_ = 0;  // of active bytes; the user's resets do not steer the policy
  size_t idle_loan_size_ = 0;    // of the latest loan that was freed and not yet repaid

  std::mutex growth_;
  std::unique_ptr<Backing> backing_;
  std::atomic<size_t> limit_{std::numeric_limits<size_t>::max()};
  double slack_;
};

}  // namespace tessalloc
