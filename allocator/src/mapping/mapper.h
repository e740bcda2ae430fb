#pragma once

#include <map>
#include <optional>
#include <unordered_set>
#include <vector>

#include "blocks/block.h"
#include "mapping/holdings.h"
#include "streams/pending_work.h"

namespace tessalloc {

// The memory behind one handle from cuMemCreate.
struct Physical {
  PageHandle handle = 0;
  size_t size = 0;
  SizeRange range = kLargeRange;  // which it is counted under
  bool on_host = false;
  Gauge* pool_share = nullptr;  // see Holdings
};

// Makes all of one device's virtual memory calls, for the common pages, for private pools and for
// imports. After any failed call its table of mappings still agrees with the driver. What is left
// at its destruction goes back to the driver. `caller` is null, or a stream that is known to exist.
class Mapper {
 public:
  Mapper(int device, Driver& driver, Holdings& holdings, PendingWork& work, Tallies& tallies)
      : driver_(driver), holdings_(holdings), work_(work), tallies_(tallies), accessors_{device} {}
  ~Mapper();
  Mapper(const Mapper&) = delete;
  Mapper& operator=(const Mapper&) = delete;

  // Reserves `ample` bytes of addresses if they can be had, and at least `least`.
  Segment reserve(size_t least, size_t ample, size_t unit) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // Nothing may be mapped in the range that starts at `base`.
  void free_addresses(Address base) REQUIRES(growth_lock) EXCLUDES(block_lock);

  // These return nothing if the device, or the host, is full.
  std::optional<Physical> create(size_t size, SizeRange range, Gauge* pool_share)
      REQUIRES(growth_lock) EXCLUDES(block_lock);
  std::optional<Physical> create_on_host(size_t size) REQUIRES(growth_lock) EXCLUDES(block_lock);
  void release(const Physical& memory) REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Maps handles at unused addresses and opens them to every accessor. If that throws, it has
  // unmapped them again as far as it could; `is_mapped` tells which stayed, without access.
  void map(const std::vector<Extent>& extents, const Stream* caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // Unmaps the mappings that start at these addresses. If that throws, some may have gone.
  void unmap(std::vector<Address> addresses, const Stream* caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);

  bool is_mapped(Address address) const REQUIRES(growth_lock) {
    return mappings_.count(address) != 0;
  }
  // The mappings that overlap a range.
  std::vector<Extent> extents(Address begin, Address end) const REQUIRES(growth_lock);

  // Opens all present and later mappings to another device.
  void allow_peer(int peer) REQUIRES(growth_lock) EXCLUDES(block_lock);
  const std::vector<int>& accessors() const REQUIRES(growth_lock) { return accessors_; }

  // From then on, what is mapped must stay as it is. See tessalloc_stop_remapping.
  void freeze() REQUIRES(growth_lock) { is_frozen_ = true; }
  bool is_frozen() const REQUIRES(growth_lock) { return is_frozen_; }

 private:
  struct Mapping {
    Extent extent;
    bool accessible;
  };
  // Adjacent mappings of one reserved range, which one driver call can cover.
  struct Run {
    Address begin, end;
  };

  std::vector<Run> runs_of(std::vector<Address> addresses) const REQUIRES(growth_lock);
  void grant_access(const std::vector<Address>& addresses, const std::vector<int>& devices,
                    const Stream* caller) REQUIRES(growth_lock) EXCLUDES(block_lock);

  Driver& driver_;
  Holdings& holdings_;
  PendingWork& work_;
  Tallies& tallies_;
  std::map<Address, size_t> reservations_ GUARDED_BY(growth_lock);
  std::unordered_multiset<PageHandle> handles_ GUARDED_BY(growth_lock);
  std::map<Address, Mapping> mappings_ GUARDED_BY(growth_lock);
  std::vector<int> accessors_ GUARDED_BY(growth_lock);
  bool is_frozen_ GUARDED_BY(growth_lock) = false;
};

}  // namespace tessalloc
