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

#include "backing/device_state.h"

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

struct Page {
  PageHandle handle = 0;
  Pool pool = kLargePool;
  std::optional<Place> home;    // a page without one is spare
  std::optional<Place> origin;  // its last home outside the loan heap
  Mark last_use;                // while spare
  size_t mappings = 0;
  bool on_host = false;  // see Note [Spill]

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

// A device's physical pages and all their mappings. After any failed driver call it still agrees
// with the driver. Only `move_home` and `evict` run inside the device's lock.
class PagePool {
 public:
  struct Mapping {
    Place place;
    Page* page;
  };

  PagePool(DeviceState& state, size_t page_size) : state_(state), page_size_(page_size) {}
  ~PagePool();
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  size_t page_size() const { return page_size_; }
  size_t reserved_bytes() const { return (pages_.size() - host_pages_) * page_size_; }
  size_t spilled_bytes() const { return host_pages_ * page_size_; }
  std::list<Page>& pages() { return pages_; }
  size_t page_count() const { return pages_.size(); }
  size_t spare_count() const { return pages_.size() - homes_; }
  size_t alias_count() const { return mappings_ - homes_; }

  // Up to the highest that was ever mapped; the rest are empty.
  const std::vector<Slot>& slots(const Segment& segment) { return slots_[&segment]; }
  Slot& slot(Place place);
  Address address(Place place) const { return place.segment->base + place.index * page_size_; }
  std::vector<Place> aliases() const;

  // Adds a spare page, unless the device is full.
  bool create(Pool pool);
  // Likewise, unless the host cannot spare one.
  bool create_on_host();
  // Releases spare pages that are mapped nowhere.
  void release_unmapped();

  // Maps pages at empty places and opens them: all of them, or none.
  void map(const std::vector<Mapping>& mappings, const Stream* caller);
  // The places must be aliases whose marks have finished.
  void unmap(std::vector<Place> places, const Stream* caller);
  // Unmaps those of the aliases whose marks have finished.
  void unmap_finished(std::vector<Place> aliases, const Stream* caller);
  void allow_peer(int peer);

  // The page must be spare and mapped there.
  void move_home(Page& page, Place place);
  // Makes the page spare, and its home an alias.
  void evict(Page& page, Mark last_use);

  // An address outside the heaps, at which to fill a page.
  Place scratch();
  void free_scratch_if_unmapped();

  // Stops tracking a segment if nothing is mapped in it.
  bool forget_if_unmapped(const Segment& segment);

 private:
  bool add_page(Pool pool, bool on_host);
  template <class Predicate>
  std::vector<Place> places_where(Predicate&& matches) const;
  // Calls `action(first, count)` for each run of adjacent places.
  template <class Action>
  static void for_each_run(std::vector<Place>& places, Action&& action);
  void grant_access(std::vector<Place> places, const std::vector<int>& devices,
                    const Stream* caller);

  DeviceState& state_;
  size_t page_size_;
  std::list<Page> pages_;
  std::unordered_map<const Segment*, std::vector<Slot>> slots_;
  std::optional<Segment> scratch_;
  size_t host_pages_ = 0;
  size_t mappings_ = 0;
  size_t homes_ = 0;
  uint64_t evictions_ = 0;
};

}  // namespace tessalloc
