#include "pages/host_pages.h"

#include <algorithm>
#include <string>

#include "os/host_memory.h"
#include "support/error.h"

namespace tessalloc {

Block* HostPages::supply(const Request& request, size_t budget) {
  for (;;) {
    std::optional<ClaimedWindow> claimed;
    size_t lacking = 0;  // stays so if it is addresses that are lacking
    size_t addresses = request.size + sizes_.usual();
    {
      const BlockGuard guard(lock_);
      heaps_.repay_loans();
      Survey survey = heaps_.survey(request.usable(), 0, true);
      survey.largest_page = std::max(survey.largest_page, sizes_.usual());
      addresses += survey.largest_page;
      const auto find = [&](size_t most_new_bytes) REQUIRES(growth_lock, block_lock) {
        const WindowQuery query{request.size, Donors::kAnyIdle, most_new_bytes, request.may_unmap,
                                true};
        return find_window(query, survey.spans[kLoanHeap], survey, table_);
      };
      if (const auto wanted = find(kUnlimited)) {
        lacking = survey.admit_spilled(table_, request.usable(), wanted->new_bytes);
        if (const auto window = find(0))
          claimed = heaps_.claim(request, WindowPlan(request, *window, survey, sizes_));
      }
    }
    if (claimed) return heaps_.back(request, *claimed);
    lacking ? add_pages(lacking, request, budget) : heaps_.add_segment(kLoanHeap, addresses, false);
  }
}

Page* HostPages::create_on_device(size_t least, size_t limit, size_t keep_free) {
  const size_t room = round_down(holdings_.room(limit, keep_free), table_.granule());
  return room >= least ? table_.create(std::min(room, sizes_.usual()), kLargeRange) : nullptr;
}

void HostPages::add_pages(size_t bytes, const Request& request, size_t budget) {
  while (bytes > 0) {
    const Page* page = create_on_device(table_.granule(), request.limit, request.keep_free);
    if (!page) break;
    bytes = saturating_sub(bytes, page->size());
  }
  const size_t size = sizes_.usual();
  if (holdings_.spilled() + round_up(bytes, size) > budget) {
    throw Error(TESSALLOC_OUT_OF_MEMORY, "its budget of " + format_size(budget) + " is too small");
  }
  const std::optional<int> node = driver_.host_node();
  for (; bytes > 0; bytes = saturating_sub(bytes, size)) {
    const bool can_spare = !node || size <= os::host_memory_to_spare(*node);
    if (!can_spare || !table_.create_on_host(size)) {
      throw Error(TESSALLOC_OUT_OF_MEMORY, "the host is short of memory too");
    }
  }
}

size_t HostPages::bytes_in_use() {
  const BlockGuard guard(lock_);
  heaps_.survey(is_any, 0, true);  // which sets each page's `idle`
  const auto in_use = [](const Page& page) {
    return page.memory.on_host && page.home && !page.idle;
  };
  const auto count = std::count_if(table_.pages().begin(), table_.pages().end(), in_use);
  return sizes_.usual() * static_cast<size_t>(count);
}

void HostPages::move_to_device(size_t limit, size_t keep_free) {
  release_.release_idle_host_pages();
  std::vector<Page*> spilled;
  for (Page& page : table_.pages()) {
    if (page.home && !table_.slot(*page.home).accessible) map_either(page, page);
    if (page.memory.on_host && page.home) spilled.push_back(&page);
  }
  const std::vector<Page*> fresh = spare_device_pages(spilled.size(), limit, keep_free);
  for (size_t i = 0; i < fresh.size(); ++i) replace(*spilled[i], *fresh[i]);
  release_.release_idle_host_pages();
}

// Up to `count` of the usual size: idle ones, and then new ones in place of other idle ones.
std::vector<Page*> HostPages::spare_device_pages(size_t count, size_t limit, size_t keep_free) {
  const size_t size = sizes_.usual();
  const auto idle_ones = [&]() REQUIRES(growth_lock, block_lock) {
    std::vector<IdlePage> idle = heaps_.survey(is_finished, 0).idle;
    const auto is_unsuited = [&](const IdlePage& entry) { return entry.page->size() != size; };
    idle.erase(std::remove_if(idle.begin(), idle.end(), is_unsuited), idle.end());
    std::stable_sort(idle.begin(), idle.end(), [](const IdlePage& a, const IdlePage& b) {
      return a.run_bytes < b.run_bytes;
    });
    idle.resize(std::min(idle.size(), count));
    return idle;
  };
  size_t suited = 0;
  {
    const BlockGuard guard(lock_);
    suited = idle_ones().size();
  }
  if (const size_t room = holdings_.room(limit, keep_free);
      suited + room / size < count && size > table_.granule()) {
    release_.release_finished_pages(count * size - room, nullptr);
  }
  std::vector<Page*> found;
  {
    const BlockGuard guard(lock_);
    const std::vector<IdlePage> idle = idle_ones();
    heaps_.evict(idle);
    for (const IdlePage& entry : idle) found.push_back(entry.page);
  }
  while (found.size() < count) {
    Page* page = create_on_device(size, limit, keep_free);
    if (!page) break;
    found.push_back(page);
  }
  return found;
}

// A live tensor has the address, so one of the two pages, which hold the same bytes, has to end up
// there.
void HostPages::map_either(Page& old, Page& fresh) {
  constexpr int kAttempts = 16;
  const Place place = *old.home;
  {
    const BlockGuard guard(lock_);
    table_.evict(old, Mark{});
  }
  std::string cause;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    try {
      if (table_.is_mapped(place)) table_.unmap({place}, nullptr);
      table_.map({{place, attempt % 2 ? &old : &fresh}}, nullptr);
    } catch (const Error& error) {
      cause = error.what();
    }
    if (table_.is_mapped(place) && table_.slot(place).accessible) break;
  }
  if (!table_.is_mapped(place)) table_.keep_place_for(old, place);
  const Slot& slot = table_.slot(place);
  if (slot.page != &old) tallies_.add(Tallies::kReturnedBytes, fresh.size());
  {
    const BlockGuard guard(lock_);
    table_.move_home(*slot.page, place);
  }
  if (slot.accessible) return;
  throw Error(TESSALLOC_DRIVER_ERROR,
              "the driver keeps refusing to map a page of a spilled tensor: " + cause +
                  ". Its bytes are kept, but using them is an illegal address until "
                  "tessalloc.return_spilled() has succeeded");
}

void HostPages::replace(Page& spilled, Page& fresh) {
  const Place place = *spilled.home;
  const Place scratch = table_.scratch(fresh.size());
  if (table_.is_mapped(scratch)) table_.unmap({scratch}, nullptr);
  table_.map({{scratch, &fresh}}, nullptr);
  driver_.copy(scratch.address, place.address, fresh.size());
  table_.unmap({scratch}, nullptr);
  map_either(spilled, fresh);
}

}  // namespace tessalloc
