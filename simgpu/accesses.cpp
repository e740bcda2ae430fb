#include "accesses.h"

#include <algorithm>
#include <utility>

namespace simgpu {
namespace {

void sort_by_begin(std::vector<Range>& ranges) {
  std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.begin < b.begin; });
}

// Counted from the access's first byte.
std::vector<Range> runs_of(const Access& access) {
  std::vector<Range> runs{{0, access.repeats.empty() ? access.addresses.size : access.run}};
  for (const Dimension& dimension : access.repeats) {
    const size_t inner = runs.size();
    for (size_t i = inner; i < inner * dimension.size; ++i) {
      runs.push_back({runs[i - inner].begin + dimension.stride, access.run});
    }
  }
  sort_by_begin(runs);
  return runs;
}

std::vector<Range> physical_runs_of(const Access& access) {
  std::vector<Range> found;
  auto first_piece = access.physical.begin();
  size_t first_offset = 0;
  for (const Range& run : runs_of(access)) {
    while (first_offset + first_piece->size <= run.begin) first_offset += first_piece++->size;
    size_t offset = first_offset;
    for (auto piece = first_piece; offset < run.end(); offset += piece++->size) {
      const size_t begin = std::max(run.begin, offset);
      const size_t end = std::min(run.end(), offset + piece->size);
      found.push_back({piece->begin + (begin - offset), end - begin});
    }
  }
  sort_by_begin(found);
  return found;
}

bool sorted_ranges_overlap(const std::vector<Range>& ours, const std::vector<Range>& theirs) {
  for (auto a = ours.begin(), b = theirs.begin(); a != ours.end() && b != theirs.end();) {
    if (a->overlaps(*b)) return true;
    ++(a->end() <= b->begin ? a : b);
  }
  return false;
}

}  // namespace

Access strided_access(uintptr_t begin, size_t item_size, std::vector<Dimension> dimensions,
                      bool writes) {
  std::sort(dimensions.begin(), dimensions.end(),
            [](Dimension a, Dimension b) { return a.stride < b.stride; });
  Access access{{begin, item_size}, {}, writes, 0, {}, item_size};
  for (const Dimension& dimension : dimensions) {
    if (dimension.size == 1) continue;
    access.addresses.size += (dimension.size - 1) * dimension.stride;
    if (access.repeats.empty() && dimension.stride <= access.run) {
      access.run = access.addresses.size;
    } else {
      access.repeats.push_back(dimension);
    }
  }
  return access;
}

bool conflict(const Access& a, const Access& b) {
  if (!a.writes && !b.writes) return false;
  const bool spans_overlap =
      std::any_of(a.physical.begin(), a.physical.end(), [&](const Range& mine) {
        return std::any_of(b.physical.begin(), b.physical.end(),
                           [&](const Range& theirs) { return mine.overlaps(theirs); });
      });
  if (!spans_overlap || (a.repeats.empty() && b.repeats.empty())) return spans_overlap;
  return sorted_ranges_overlap(physical_runs_of(a), physical_runs_of(b));
}

bool touches(const Access& access, Range addresses) {
  if (!access.addresses.overlaps(addresses)) return false;
  const std::vector<Range> runs = runs_of(access);
  return std::any_of(runs.begin(), runs.end(), [&](Range run) {
    return Range{access.addresses.begin + run.begin, run.size}.overlaps(addresses);
  });
}

}  // namespace simgpu
