#include "pages/window_plan.h"

#include <algorithm>

namespace tessalloc {

WindowPlan::WindowPlan(const Window& window, const Survey& survey, PageTable& table) {
  const Segment& segment = window.span.segment();
  std::vector<Place> holes;
  const size_t end =
      round_up(window.span.end - segment.base, table.page_size()) / table.page_size();
  for (size_t index = (window.span.begin - segment.base) / table.page_size(); index < end;
       ++index) {
    const Place place{&segment, index};
    Page* page = table.slot(place).page;
    if (page && page->home == place) {
      page->idle = false;
    } else {
      holes.push_back(place);
    }
  }

  std::vector<Place> lacking;
  for (const Place& place : holes) {
    const Slot& slot = table.slot(place);
    if (can_return(slot, window.donors)) {
      slot.page->idle = false;
      slot.page->times_in_window = 1;
      returns.push_back({place, slot.page});
      continue;
    }
    if (slot.page) unmaps.push_back(place);
    lacking.push_back(place);
  }

  std::vector<IdlePage> candidates;
  for (const IdlePage& idle : survey.idle) {
    if (idle.page->times_in_window) donors.push_back(idle);
    if (can_donate(*idle.page, window.donors)) candidates.push_back(idle);
    idle.page->times_in_window = 0;
  }
  const auto chosen_end = candidates.begin() + static_cast<ptrdiff_t>(lacking.size());
  std::partial_sort(candidates.begin(), chosen_end, candidates.end(), better_donor);
  for (size_t i = 0; i < lacking.size(); ++i) {
    donors.push_back(candidates[i]);
    maps.push_back({lacking[i], candidates[i].page});
  }
}

}  // namespace tessalloc
