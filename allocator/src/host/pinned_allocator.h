#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "driver/driver.h"
#include "host/pinned_demand.h"
#include "host/pinned_heap.h"
#include "tessalloc/host.h"

namespace tessalloc {

// Page-locked memory in blocks of the size asked for, reused behind the events of their copies.
class PinnedAllocator {
 public:
  // `capturing` says whether any device may have a capture under way, which unpinning would end.
  // cuMemFreeHost waits for the devices, so memory is only trimmed while they are `idle`.
  PinnedAllocator(std::function<bool()> capturing, std::function<bool()> idle)
      : capturing_(std::move(capturing)), idle_(std::move(idle)) {}
  ~PinnedAllocator();
  PinnedAllocator(const PinnedAllocator&) = delete;
  PinnedAllocator& operator=(const PinnedAllocator&) = delete;

  // The first `driver` is kept, to pin and unpin with.
  Address allocate(size_t bytes, const std::function<Driver&()>& driver);
  // These return false for an address that is not in, or at the start of, a live block.
  bool record_stream(Address inside, Driver& driver, StreamHandle stream);
  bool free(Address block);

  void empty_cache();
  void end_step();
  void end_epoch();

  tessalloc_pinned_stats stats();
  void reset_peaks();
  void reset_totals();

 private:
  using Stream = std::pair<Driver*, StreamHandle>;
  struct Block {
    size_t size = 0;
    uint64_t born = 0;
    bool is_live = true;
    std::vector<Stream> streams = {};
    size_t awaited = 0;  // streams that have yet to finish with it
  };
  struct Wait {
    EventHandle event;
    Address block;
  };
  using Lock = std::unique_lock<std::mutex>;
  // The job waits only where it would be refused, or has asked to. See Note [Waits].
  enum class IfBusy { kPostpone, kWait };

  // All of these need `mutex_`. Those that take the lock let go of it while they call the driver.
  std::optional<Address> take(size_t size);
  void wait_for(Stream stream, Address block);
  void collect_finished();
  bool may_block(Lock& lock, IfBusy if_busy);
  void collect_unrecorded(Lock& lock, IfBusy if_busy);
  void count_down(Address block);
  bool pin(Lock& lock, Pool pool, size_t size);
  // False if some had to stay for now.
  bool unpin_idle(Lock& lock, Pool pool, IfBusy if_busy, size_t down_to = 0);
  void grow(Lock& lock, size_t size);
  void trim(Lock& lock);
  bool resize_large_pool(Lock& lock);

  std::function<bool()> capturing_;
  std::function<bool()> idle_;
  std::atomic<bool> trim_is_postponed_{false};
  std::mutex resizing_;  // held while pinning or unpinning, which is slow; taken before `mutex_`
  std::mutex mutex_;
  Driver* driver_ = nullptr;
  PinnedHeap heap_;
  std::map<Address, Block> blocks_;
  std::map<Stream, std::deque<Wait>> waits_;
  std::vector<std::pair<Driver*, Address>> unrecorded_;  // the driver refused their events
  std::map<Driver*, std::vector<EventHandle>> spare_events_;
  std::array<PinnedDemand, 2> demand_;  // by pool, like the next
  std::array<size_t, 2> held_ = {};
  uint64_t births_ = 0;
  bool grew_in_epoch_ = false;
  Gauge active_blocks_, active_bytes_, segments_, held_bytes_;
  tessalloc_call_times pinning_ = {}, unpinning_ = {};
};

}  // namespace tessalloc
