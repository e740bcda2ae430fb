#include "mapping/mapper.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace tessalloc {

Mapper::~Mapper() {
  std::vector<Address> all;
  for (const auto& [address, mapping] : mappings_) all.push_back(address);
  for (const Run& run : runs_of(std::move(all))) {
    succeeds([&] { driver_.unmap(run.begin, run.end - run.begin); });
  }
  for (const PageHandle handle : handles_) succeeds([&] { driver_.release_page(handle); });
  for (const auto& range : reservations_) {
    succeeds([&] { driver_.free_addresses(range.first, range.second); });
  }
}

Segment Mapper::reserve(size_t least, size_t ample, size_t unit) {
  least = round_up(least, unit);
  for (size_t size = std::max(least, round_up(ample, unit));;
       size = std::max(least, round_down(size / 4, unit))) {
    try {
      tallies_.add(Tallies::kDriverCalls);
      const Address base = driver_.reserve_addresses(size);
      reservations_.emplace(base, size);
      return {base, size};
    } catch (const Error& error) {
      // Addresses run short under `ulimit -v` and on some embedded devices.
      if (error.status() != TESSALLOC_OUT_OF_MEMORY || size == least) throw;
    }
  }
}

void Mapper::free_addresses(Address base) {
  tallies_.add(Tallies::kDriverCalls);
  driver_.free_addresses(base, reservations_.at(base));
  reservations_.erase(base);
}

std::optional<Physical> Mapper::create(size_t size, SizeRange range, Gauge* pool_share) {
  tallies_.add(Tallies::kDriverCalls);
  const auto handle = driver_.create_page(size);
  if (!handle) return std::nullopt;
  handles_.insert(*handle);
  holdings_.add_reserved(range, size, pool_share);
  return Physical{*handle, size, range, false, pool_share};
}

std::optional<Physical> Mapper::create_on_host(size_t size) {
  tallies_.add(Tallies::kDriverCalls);
  const auto handle = driver_.create_host_page(size);
  if (!handle) return std::nullopt;
  handles_.insert(*handle);
  holdings_.add_spilled(size);
  return Physical{*handle, size, kLargeRange, true, nullptr};
}

void Mapper::release(const Physical& memory) {
  tallies_.add(Tallies::kDriverCalls);
  driver_.release_page(memory.handle);
  handles_.erase(handles_.find(memory.handle));
  if (memory.on_host) {
    holdings_.remove_spilled(memory.size);
  } else {
    holdings_.remove_reserved(memory.range, memory.size, memory.pool_share);
  }
}

void Mapper::map(const std::vector<Extent>& extents, const Stream* caller) {
  std::vector<Address> mapped;
  mapped.reserve(extents.size());
  try {
    for (const Extent& extent : extents) {
      tallies_.add(Tallies::kDriverCalls);
      driver_.map(extent.address, extent.size, extent.handle);
      mappings_.emplace(extent.address, Mapping{extent, false});
      mapped.push_back(extent.address);
    }
    grant_access(mapped, accessors_, caller);
  } catch (...) {
    succeeds([&]() REQUIRES(growth_lock) {
      if (work_.may_unmap(caller)) unmap(mapped, caller);
    });
    throw;
  }
  for (const Address address : mapped) mappings_.at(address).accessible = true;
}

void Mapper::unmap(std::vector<Address> addresses, const Stream* caller) {
  for (const Run& run : runs_of(std::move(addresses))) {
    work_.count_blocking_call(caller);
    driver_.unmap(run.begin, run.end - run.begin);
    mappings_.erase(mappings_.find(run.begin), mappings_.lower_bound(run.end));
    tallies_.add(Tallies::kUnmappedBytes, run.end - run.begin);
  }
}

std::vector<Extent> Mapper::extents(Address begin, Address end) const {
  auto next = mappings_.upper_bound(begin);
  if (next != mappings_.begin() && std::prev(next)->second.extent.end() > begin) --next;
  std::vector<Extent> found;
  for (; next != mappings_.end() && next->first < end; ++next) found.push_back(next->second.extent);
  return found;
}

void Mapper::allow_peer(int peer) {
  if (std::find(accessors_.begin(), accessors_.end(), peer) != accessors_.end()) return;
  // Aliases are opened too, since a page can move back to one without a driver call.
  std::vector<Address> open;
  for (const auto& [address, mapping] : mappings_) {
    if (mapping.accessible) open.push_back(address);
  }
  grant_access(open, {peer}, nullptr);
  accessors_.push_back(peer);
}

void Mapper::grant_access(const std::vector<Address>& addresses, const std::vector<int>& devices,
                          const Stream* caller) {
  for (const Run& run : runs_of(addresses)) {
    work_.count_blocking_call(caller);
    driver_.grant_access(run.begin, run.end - run.begin, devices);
  }
}

std::vector<Mapper::Run> Mapper::runs_of(std::vector<Address> addresses) const {
  std::sort(addresses.begin(), addresses.end());
  std::vector<Run> runs;
  for (const Address address : addresses) {
    if (runs.empty() || runs.back().end != address || reservations_.count(address)) {
      runs.push_back({address, address});
    }
    runs.back().end += mappings_.at(address).extent.size;
  }
  return runs;
}

}  // namespace tessalloc
