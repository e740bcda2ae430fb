#include "pages/page_table.h"

#include <algorithm>
#include <utility>

namespace tessalloc {

Slot& PageTable::slot(Place place) {
  std::vector<Slot>& slots = slots_[place.segment];
  if (place.index >= slots.size()) slots.resize(place.index + 1);
  return slots[place.index];
}

std::vector<Place> PageTable::aliases(bool (*matches)(const Page&)) const {
  std::vector<Place> places;
  for (const auto& [segment, slots] : slots_) {
    for (size_t index = 0; index < slots.size(); ++index) {
      const Place place{segment, index};
      const Page* page = slots[index].page;
      if (page && !(page->home == place) && matches(*page)) places.push_back(place);
    }
  }
  return places;
}

bool PageTable::add(const std::optional<Physical>& memory) {
  if (memory) pages_.emplace_back().memory = *memory;
  return memory.has_value();
}

bool PageTable::create(SizeRange range) { return add(mapper_.create(page_size_, range, nullptr)); }

bool PageTable::create_on_host() { return add(mapper_.create_on_host(page_size_)); }

Place PageTable::scratch() {
  if (!scratch_) scratch_ = mapper_.reserve(page_size_, page_size_, page_size_);
  return {&*scratch_, 0};
}

void PageTable::free_scratch_if_unmapped() {
  if (!scratch_ || !forget_if_unmapped(*scratch_)) return;
  mapper_.free_addresses(scratch_->base);
  scratch_.reset();
}

void PageTable::release_unmapped() {
  for (auto next = pages_.begin(); next != pages_.end();) {
    const auto page = next++;
    if (page->mappings > 0) continue;
    mapper_.release(page->memory);
    pages_.erase(page);
  }
}

void PageTable::map(const std::vector<Mapping>& mappings, const Stream* caller) {
  std::vector<Extent> extents;
  extents.reserve(mappings.size());
  for (const auto& [place, page] : mappings) {
    extents.push_back({address(place), page_size_, page->memory.handle, page->memory.on_host});
  }
  try {
    mapper_.map(extents, caller);
  } catch (...) {
    note_mapped(mappings, false);
    throw;
  }
  tallies_.add(Tallies::kRemappedBytes, note_mapped(mappings, true) * page_size_);
}

size_t PageTable::note_mapped(const std::vector<Mapping>& mappings, bool accessible) {
  size_t remapped = 0;
  for (const auto& [place, page] : mappings) {
    if (!mapper_.is_mapped(address(place))) continue;
    slot(place) = {page, accessible, Mark{}, 0};
    if (page->mappings++ > 0) ++remapped;
    ++mappings_;
  }
  return remapped;
}

void PageTable::unmap(const std::vector<Place>& places, const Stream* caller) {
  std::vector<Address> addresses;
  addresses.reserve(places.size());
  for (const Place& place : places) addresses.push_back(address(place));
  try {
    mapper_.unmap(std::move(addresses), caller);
  } catch (...) {
    note_unmapped(places);
    throw;
  }
  note_unmapped(places);
}

void PageTable::note_unmapped(const std::vector<Place>& places) {
  for (const Place& place : places) {
    if (mapper_.is_mapped(address(place))) continue;
    Page& page = *std::exchange(slot(place), {}).page;
    --page.mappings;
    if (page.origin == place) page.origin.reset();
    --mappings_;
  }
}

void PageTable::unmap_finished(std::vector<Place> aliases, const Stream* caller) {
  {
    const BlockGuard guard(lock_);
    const auto pending = [&](Place place)
                             REQUIRES(block_lock) { return !slot(place).last_use.finished(); };
    aliases.erase(std::remove_if(aliases.begin(), aliases.end(), pending), aliases.end());
  }
  unmap(aliases, caller);
}

void PageTable::move_home(Page& page, Place place) {
  page.home = place;
  if (place.segment->heap != kLoanHeap) page.origin = place;
  ++homes_;
  const SizeRange range = range_of(place.segment->heap);
  if (page.memory.range == range) return;
  holdings_.move_reserved(std::exchange(page.memory.range, range), range, page_size_);
}

void PageTable::evict(Page& page, Mark last_use) {
  Slot& left = slot(*page.home);
  left.last_use = page.last_use = last_use;
  left.stale_since = ++evictions_;
  page.home.reset();
  --homes_;
}

bool PageTable::forget_if_unmapped(const Segment& segment) {
  const std::vector<Slot>& all = slots(segment);
  if (std::any_of(all.begin(), all.end(), [](const Slot& slot) { return slot.page; })) return false;
  slots_.erase(&segment);
  return true;
}

}  // namespace tessalloc
