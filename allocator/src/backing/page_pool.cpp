#include "backing/page_pool.h"

#include <algorithm>
#include <utility>

#include "backing/segments.h"
#include "support/error.h"

namespace tessalloc {

template <class Predicate>
std::vector<Place> PagePool::places_where(Predicate&& matches) const {
  std::vector<Place> places;
  for (const auto& [segment, slots] : slots_) {
    for (size_t index = 0; index < slots.size(); ++index) {
      const Place place{segment, index};
      if (slots[index].page && matches(place, slots[index])) places.push_back(place);
    }
  }
  return places;
}

template <class Action>
void PagePool::for_each_run(std::vector<Place>& places, Action&& action) {
  std::sort(places.begin(), places.end());
  for (size_t start = 0, end = 0; start < places.size(); start = end) {
    const Place first = places[start];
    while (end < places.size() && places[end] == Place{first.segment, first.index + end - start}) {
      ++end;
    }
    action(first, end - start);
  }
}

PagePool::~PagePool() {
  auto mapped = places_where([](Place, const Slot&) { return true; });
  for_each_run(mapped, [&](Place first, size_t count) {
    succeeds([&] { state_.driver.unmap(address(first), count * page_size_); });
  });
  for (const Page& page : pages_) succeeds([&] { state_.driver.release_page(page.handle); });
  if (scratch_) succeeds([&] { state_.driver.free_addresses(scratch_->base, scratch_->size); });
}

Slot& PagePool::slot(Place place) {
  std::vector<Slot>& slots = slots_[place.segment];
  if (place.index >= slots.size()) slots.resize(place.index + 1);
  return slots[place.index];
}

std::vector<Place> PagePool::aliases() const {
  return places_where([](Place place, const Slot& slot) { return !(slot.page->home == place); });
}

bool PagePool::add_page(Pool pool, bool on_host) {
  std::list<Page> fresh(1);  // first, so that a handle is never left without its record
  state_.tally(&Tallies::driver_calls);
  Driver& driver = state_.driver;
  const auto handle =
      on_host ? driver.create_host_page(page_size_) : driver.create_page(page_size_);
  if (!handle) return false;
  fresh.front().handle = *handle;
  fresh.front().pool = pool;
  fresh.front().on_host = on_host;
  pages_.splice(pages_.end(), fresh);
  return true;
}

bool PagePool::create(Pool pool) {
  if (!add_page(pool, false)) return false;
  state_.add_reserved(pool, page_size_);
  return true;
}

bool PagePool::create_on_host() {
  if (!add_page(kLargePool, true)) return false;
  ++host_pages_;
  state_.change_spilled(page_size_, true);
  return true;
}

Place PagePool::scratch() {
  if (!scratch_) scratch_ = reserve_segment(state_, page_size_, page_size_, page_size_);
  return {&*scratch_, 0};
}

void PagePool::free_scratch_if_unmapped() {
  if (!scratch_ || !forget_if_unmapped(*scratch_)) return;
  state_.tally(&Tallies::driver_calls);
  state_.driver.free_addresses(scratch_->base, scratch_->size);
  scratch_.reset();
}

void PagePool::release_unmapped() {
  for (auto page = pages_.begin(); page != pages_.end();) {
    if (page->mappings > 0) {
      ++page;
      continue;
    }
    state_.tally(&Tallies::driver_calls);
    state_.driver.release_page(page->handle);
    if (page->on_host) {
      --host_pages_;
      state_.change_spilled(page_size_, false);
    } else {
      state_.remove_reserved(page->pool, page_size_);
    }
    page = pages_.erase(page);
  }
}

void PagePool::map(const std::vector<Mapping>& mappings, const Stream* caller) {
  std::vector<Place> mapped;
  mapped.reserve(mappings.size());
  size_t remapped = 0;
  try {
    for (const auto& [place, page] : mappings) {
      Slot& target = slot(place);
      state_.tally(&Tallies::driver_calls);
      state_.driver.map(address(place), page_size_, page->handle);
      target = {page, false, Mark{}, 0};
      if (page->mappings++ > 0) remapped += page_size_;
      ++mappings_;
      mapped.push_back(place);
    }
    grant_access(mapped, state_.accessors, caller);
  } catch (...) {
    // Whatever cannot be unmapped now stays on the books as an inaccessible alias.
    succeeds([&] {
      if (!state_.in_capture(caller)) unmap(mapped, caller);
    });
    throw;
  }
  for (const Place& place : mapped) slot(place).accessible = true;
  state_.tally(&Tallies::remapped_bytes, remapped);
}

void PagePool::unmap(std::vector<Place> places, const Stream* caller) {
  for_each_run(places, [&](Place first, size_t count) {
    state_.tally_blocking_call(caller);
    state_.driver.unmap(address(first), count * page_size_);
    for (size_t i = 0; i < count; ++i) {
      const Place place{first.segment, first.index + i};
      Page& page = *std::exchange(slot(place), {}).page;
      --page.mappings;
      if (page.origin == place) page.origin.reset();
    }
    mappings_ -= count;
    state_.tally(&Tallies::unmapped_bytes, count * page_size_);
  });
}

void PagePool::unmap_finished(std::vector<Place> aliases, const Stream* caller) {
  {
    const std::lock_guard lock(state_.lock);
    const auto pending = [&](Place place) { return !slot(place).last_use.finished(); };
    aliases.erase(std::remove_if(aliases.begin(), aliases.end(), pending), aliases.end());
  }
  unmap(std::move(aliases), caller);
}

void PagePool::allow_peer(int peer) {
  // Aliases too, since a page can move back to one without a driver call.
  grant_access(places_where([](Place, const Slot& slot) { return slot.accessible; }), {peer},
               nullptr);
}

void PagePool::grant_access(std::vector<Place> places, const std::vector<int>& devices,
                            const Stream* caller) {
  for_each_run(places, [&](Place first, size_t count) {
    state_.tally_blocking_call(caller);
    state_.driver.grant_access(address(first), count * page_size_, devices);
  });
}

void PagePool::move_home(Page& page, Place place) {
  page.home = place;
  if (place.segment->heap != kLoanHeap) page.origin = place;
  ++homes_;
  const Pool pool = pool_of(place.segment->heap);
  if (page.pool == pool) return;
  state_.reserved_handles.move(page.pool, pool, 1);
  state_.reserved_bytes.move(page.pool, pool, page_size_);
  page.pool = pool;
}

void PagePool::evict(Page& page, Mark last_use) {
  Slot& left = slot(*page.home);
  left.last_use = page.last_use = last_use;
  left.stale_since = ++evictions_;
  page.home.reset();
  --homes_;
}

bool PagePool::forget_if_unmapped(const Segment& segment) {
  const std::vector<Slot>& all = slots(segment);
  if (std::any_of(all.begin(), all.end(), [](const Slot& slot) { return slot.page; })) return false;
  slots_.erase(&segment);
  return true;
}

}  // namespace tessalloc
