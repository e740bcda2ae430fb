// Note [Aliases]
// A page that moves is mapped at its new address and stays mapped at the old one, as a stale alias.
// Not unmapping means not waiting for the work that used the old address, and lets the page move
// back without any driver call. Only a page's home is ever handed out. An alias is unmapped when
// its address is needed for another page or aliases grow too many, and only behind a finished mark.
#pragma once

#include <cstddef>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "mapping/mapper.h"

namespace tessalloc {

// A page-sized stretch of a segment's addresses.
struct Place {
  const Segment* segment = nullptr;
  size_t index = 0;

  bool operator==(const Place& other) const {
    return segment == other.segment && index == other.index;
  }
  bool operator<(const Place& other) const {
    return segment == other.segment ? index < other.index : segment->base < other.segment->base;
  }
};

// One of the equal handles that back the common heaps.
struct Page {
  Physical memory;
  std::optional<Place> home;    // a page without one is spare
  std::optional<Place> origin;  // its last home outside the loan heap
  Mark last_use;                // while spare
  size_t mappings = 0;

  // Scratch for planning one request.
  bool idle = false;
  size_t times_in_window = 0;
};

// What is mapped at a place.
struct Slot {
  Page* page = nullptr;
  bool accessible = false;
  Mark last_use;             // of this address, while it is an alias
  uint64_t stale_since = 0;  // orders the aliases by age
};

// Which page is mapped at each place of the common heaps, and which of its places is its home. It
// follows the Mapper, also after a failed driver call. Whoever keeps a reference to the table
// declares it guarded by the growth lock.
class PageTable {
 public:
  struct Mapping {
    Place place;
    Page* page;
  };

  PageTable(BlockLock& lock, Mapper& mapper, Holdings& holdings, Tallies& tallies, size_t page_size)
      : lock_(lock),
        mapper_(mapper),
        holdings_(holdings),
        tallies_(tallies),
        page_size_(page_size) {}
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;

  size_t page_size() const { return page_size_; }
  size_t pages_for(size_t bytes) const { return round_up(bytes, page_size_) / page_size_; }
  size_t reserved_bytes() const { return pages_.size() * page_size_ - holdings_.spilled(); }
  std::list<Page>& pages() { return pages_; }
  size_t spare_count() const { return pages_.size() - homes_; }
  size_t alias_count() const { return mappings_ - homes_; }

  // Up to the highest that was ever mapped; the rest are empty.
  const std::vector<Slot>& slots(const Segment& segment) { return slots_[&segment]; }
  Slot& slot(Place place);
  Address address(Place place) const { return place.segment->base + place.index * page_size_; }
  // The aliases of the pages for which `matches` holds.
  std::vector<Place> aliases(bool (*matches)(const Page&)) const;

  // These add a spare page, unless the device or the host is full.
  bool create(SizeRange range) REQUIRES(growth_lock) EXCLUDES(block_lock);
  bool create_on_host() REQUIRES(growth_lock) EXCLUDES(block_lock);
  // Releases spare pages that are mapped nowhere.
  void release_unmapped() REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Maps pages at empty places. What a failure leaves mapped stays as an inaccessible alias.
  void map(const std::vector<Mapping>& mappings, const Stream* caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // The places must be aliases whose marks have finished.
  void unmap(const std::vector<Place>& places, const Stream* caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);
  // Unmaps those of the aliases whose marks have finished.
  void unmap_finished(std::vector<Place> aliases, const Stream* caller) REQUIRES(growth_lock)
      EXCLUDES(block_lock);

  // The page must be spare and mapped there.
  void move_home(Page& page, Place place) REQUIRES(growth_lock, block_lock);
  // Makes the page spare, and its home an alias.
  void evict(Page& page, Mark last_use) REQUIRES(growth_lock, block_lock);

  // An address outside the heaps, at which to fill a page.
  Place scratch() REQUIRES(growth_lock) EXCLUDES(block_lock);
  void free_scratch_if_unmapped() REQUIRES(growth_lock) EXCLUDES(block_lock);

  // Stops tracking a segment if nothing is mapped in it.
  bool forget_if_unmapped(const Segment& segment);

 private:
  bool add(const std::optional<Physical>& memory);
  // These bring the slots up to date with the Mapper. The first returns how many of the pages
  // were mapped elsewhere already.
  size_t note_mapped(const std::vector<Mapping>& mappings, bool accessible) REQUIRES(growth_lock);
  void note_unmapped(const std::vector<Place>& places) REQUIRES(growth_lock);

  BlockLock& lock_;
  Mapper& mapper_;
  Holdings& holdings_;
  Tallies& tallies_;
  size_t page_size_;
  std::list<Page> pages_;
  std::unordered_map<const Segment*, std::vector<Slot>> slots_;
  std::optional<Segment> scratch_;
  size_t mappings_ = 0;
  size_t homes_ = 0;
  uint64_t evictions_ = 0;
};

}  // namespace tessalloc
