#include "pages/host_pages.h"

#include <algorithm>
#include <cstdlib>

#include "os/host_memory.h"
#include "support/error.h"
#include "support/warning.h"

namespace tessalloc {

Block* HostPages::supply(const Request& request, size_t budget) {
  for (;;) {
    std::optional<ClaimedWindow> claimed;
    size_t lacking = 0;  // stays so if it is addresses that are lacking
    {
      const BlockGuard guard(lock_);
      heaps_.repay_loans();
      Survey survey = heaps_.survey(request.usable(), 0, true);
      const auto find = [&](size_t most_new_pages) REQUIRES(growth_lock, block_lock) {
        return find_window(request.size, kLoanHeap, Donors::kAnyIdle, most_new_pages,
                           request.may_unmap, survey, table_);
      };
      if (const auto wanted = find(kUnlimited)) {
        const size_t admitted = survey.admit_spilled(table_, request.usable(), wanted->new_pages);
        lacking = std::max<size_t>(wanted->new_pages - admitted, 1);
        if (const auto window = find(0)) claimed = heaps_.claim(request, *window, survey);
      }
    }
    if (claimed) return heaps_.back(request, *claimed);
    lacking ? add_pages(lacking, request.limit, budget)
            : heaps_.add_segment(kLoanHeap, request.size);
  }
}

bool HostPages::create_on_device(size_t limit) {
  return holdings_.room(limit, 0) >= table_.page_size() && table_.create(kLargeRange);
}

void HostPages::add_pages(size_t count, size_t limit, size_t budget) {
  while (count > 0 && create_on_device(limit)) --count;
  if (holdings_.spilled() + count * table_.page_size() > budget) {
    throw Error(TESSALLOC_OUT_OF_MEMORY, "its budget of " + format_size(budget) + " is too small");
  }
  const std::optional<int> node = driver_.host_node();
  for (; count > 0; --count) {
    const bool can_spare = !node || table_.page_size() <= os::host_memory_to_spare(*node);
    if (!can_spare || !table_.create_on_host()) {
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
  return table_.page_size() * static_cast<size_t>(count);
}

void HostPages::move_to_device(size_t limit) {
  release_.release_idle_host_pages();
  std::vector<Page*> spilled;
  for (Page& page : table_.pages()) {
    if (page.memory.on_host && page.home) spilled.push_back(&page);
  }
  const std::vector<Page*> fresh = spare_device_pages(spilled.size(), limit);
  for (size_t i = 0; i < fresh.size(); ++i) replace(*spilled[i], *fresh[i]);
  release_.release_idle_host_pages();
}

// Up to `count` of them: idle ones, and then new ones.
std::vector<Page*> HostPages::spare_device_pages(size_t count, size_t limit) {
  std::vector<Page*> found;
  {
    const BlockGuard guard(lock_);
    std::vector<IdlePage> idle = heaps_.survey(is_finished, 0).idle;
    std::sort(idle.begin(), idle.end(), better_donor);
    idle.resize(std::min(idle.size(), count));
    heaps_.evict(idle);
    for (const IdlePage& entry : idle) found.push_back(entry.page);
  }
  while (found.size() < count && create_on_device(limit)) found.push_back(&table_.pages().back());
  return found;
}

// A live tensor has this address, so one of the two pages has to end up there.
Page& HostPages::map_either(Place place, Page& preferred, Page& other) {
  constexpr int kAttempts = 16;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Page& page = attempt % 2 ? other : preferred;
    const bool mapped = succeeds([&]() REQUIRES(growth_lock) {
      if (table_.slot(place).page) table_.unmap({place}, nullptr);
      table_.map({{place, &page}}, nullptr);
    });
    if (mapped) return page;
  }
  warn("the driver keeps refusing to map a live tensor's page, so the job cannot go on");
  std::abort();
}

void HostPages::replace(Page& spilled, Page& fresh) {
  const Place place = *spilled.home;
  const Place scratch = table_.scratch();
  if (table_.slot(scratch).page) table_.unmap({scratch}, nullptr);
  table_.map({{scratch, &fresh}}, nullptr);
  driver_.copy(table_.address(scratch), table_.address(place), table_.page_size());
  table_.unmap({scratch}, nullptr);
  {
    const BlockGuard guard(lock_);
    table_.evict(spilled, Mark{});
  }
  const bool unmapped = succeeds([&]() REQUIRES(growth_lock) { table_.unmap({place}, nullptr); });
  Page& now_there = unmapped ? map_either(place, fresh, spilled) : spilled;
  if (&now_there == &fresh) tallies_.add(Tallies::kReturnedBytes, table_.page_size());
  const BlockGuard guard(lock_);
  table_.move_home(now_there, place);
}

}  // namespace tessalloc
