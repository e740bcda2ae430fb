#include "backing/spill.h"

#include <algorithm>
#include <cstdlib>

#include "backing/loans.h"
#include "backing/survey.h"
#include "support/error.h"
#include "support/warning.h"

namespace tessalloc {
namespace {

// Up to `count` spare pages of the device: idle ones, and then new ones.
std::vector<Page*> spare_pages(DeviceState& state, PagePool& pages, size_t count, size_t limit) {
  std::vector<Page*> found;
  {
    const std::lock_guard lock(state.lock);
    Survey survey(state, pages, is_finished, 0);
    std::sort(survey.idle.begin(), survey.idle.end(), better_donor);
    survey.idle.resize(std::min(survey.idle.size(), count));
    evict(state, pages, survey.idle);
    for (const IdlePage& idle : survey.idle) found.push_back(idle.page);
  }
  while (found.size() < count && state.room(limit, 0) >= pages.page_size() &&
         pages.create(kLargePool)) {
    found.push_back(&pages.pages().back());
  }
  return found;
}

// The address is in use, so there is no way back: one of the two pages has to end up there.
Page& map_either(PagePool& pages, Place place, Page& preferred, Page& other) {
  constexpr int kAttempts = 16;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Page& page = attempt % 2 ? other : preferred;
    const bool mapped = succeeds([&] {
      if (pages.slot(place).page) pages.unmap({place}, nullptr);
      pages.map({{place, &page}}, nullptr);
    });
    if (mapped) return page;
  }
  warn("the driver keeps refusing to map a live tensor's page, so the job cannot go on");
  std::abort();
}

void replace(DeviceState& state, PagePool& pages, Page& spilled, Place place, Page& fresh) {
  const Place scratch = pages.scratch();
  if (pages.slot(scratch).page) pages.unmap({scratch}, nullptr);
  pages.map({{scratch, &fresh}}, nullptr);
  state.driver.copy(pages.address(scratch), pages.address(place), pages.page_size());
  pages.unmap({scratch}, nullptr);

  std::unique_lock lock(state.lock);
  pages.evict(spilled, Mark{});
  lock.unlock();
  Page* now_there = &spilled;
  if (succeeds([&] { pages.unmap({place}, nullptr); }))
    now_there = &map_either(pages, place, fresh, spilled);
  lock.lock();
  pages.move_home(*now_there, place);
  if (now_there == &fresh) state.tallies.returned_bytes += pages.page_size();
}

}  // namespace

void release_idle_spill(DeviceState& state, PagePool& pages) {
  {
    const std::lock_guard lock(state.lock);
    return_lent_pages(state, pages);
    // What is left lies across the free blocks of several streams.
    Survey survey(state, pages, is_finished, 0, true);
    const auto on_device = [](const IdlePage& idle) { return !idle.page->on_host; };
    survey.idle.erase(std::remove_if(survey.idle.begin(), survey.idle.end(), on_device),
                      survey.idle.end());
    evict(state, pages, survey.idle);
  }
  std::vector<Place> aliases = pages.aliases();
  const auto stays = [&](Place place) {
    const Page& page = *pages.slot(place).page;
    return !page.on_host || page.home;
  };
  aliases.erase(std::remove_if(aliases.begin(), aliases.end(), stays), aliases.end());
  pages.unmap_finished(aliases, nullptr);
  pages.release_unmapped();
}

size_t spilled_bytes_in_use(DeviceState& state, PagePool& pages) {
  const std::lock_guard lock(state.lock);
  const Survey marking_the_idle(state, pages, is_any, 0, true);
  const auto in_use = [](const Page& page) { return page.on_host && page.home && !page.idle; };
  return pages.page_size() *
         static_cast<size_t>(std::count_if(pages.pages().begin(), pages.pages().end(), in_use));
}

void return_spill(DeviceState& state, PagePool& pages, size_t limit) {
  release_idle_spill(state, pages);
  std::vector<std::pair<Page*, Place>> spilled;
  for (Page& page : pages.pages()) {
    if (page.on_host && page.home) spilled.emplace_back(&page, *page.home);
  }
  const std::vector<Page*> fresh = spare_pages(state, pages, spilled.size(), limit);
  for (size_t i = 0; i < fresh.size(); ++i) {
    replace(state, pages, *spilled[i].first, spilled[i].second, *fresh[i]);
  }
  release_idle_spill(state, pages);
}

}  // namespace tessalloc
