#pragma once

#include <optional>

#include "backing/backing.h"
#include "backing/device_state.h"
#include "backing/page_pool.h"
#include "backing/window_plan.h"
#include "settings.h"

namespace tessalloc {

// Expandable segments: reserved addresses, backed on demand by new pages or by idle ones from
// elsewhere. No block moves and nothing is copied.
class PagedBacking final : public Backing {
 public:
  PagedBacking(DeviceState& state, const Settings& settings) : state_(state), settings_(settings) {}
  ~PagedBacking() override;
  PagedBacking(const PagedBacking&) = delete;
  PagedBacking& operator=(const PagedBacking&) = delete;

  Block* supply(const Request& wanted) override;
  void abandon_request() override;
  Block* spill(const Request& request, size_t budget) override;
  void release_idle_spill() override;
  size_t spilled_bytes_in_use() override;
  void return_spilled(size_t limit) override;
  size_t unit(size_t limit) override { return pages_for(limit).page_size(); }
  void repay_loans() override;
  void release_idle(size_t bytes) override;
  void set_aside(size_t bytes) override;
  size_t largest_available(size_t limit) override;
  void allow_peer(int peer) override;
  std::vector<Extent> extents(const Segment& segment, Address begin, Address end) override;
  size_t spare_bytes() override;

 private:
  size_t choose_page_size(size_t limit) const;
  PagePool& pages_for(size_t limit);

  // A window, or the heap that lacks the addresses for one, or neither.
  struct Choice {
    std::optional<Window> window;
    std::optional<HeapId> heap_to_extend;
  };
  Choice choose(const Request& request, const Survey& survey, size_t affordable);

  Block* find_and_back(const Request& request);
  Block* back(const Request& request, const Window& window, const WindowPlan& plan,
              std::unique_lock<SpinLock>& lock);
  void add_pages_for_spill(size_t count, size_t limit, size_t budget);
  void add_segment(HeapId heap, size_t request_size);
  void free_unused_segments();

  Request bound_aliases(Request request);
  void evict_idle(size_t most, const Heap::Usable& usable);
  void release_finished_pages(size_t most, const Stream* caller);

  DeviceState& state_;
  Settings settings_;
  std::optional<PagePool> pages_;  // made at the first request, when the limit is known
};

}  // namespace tessalloc
