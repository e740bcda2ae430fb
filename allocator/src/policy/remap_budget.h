// Note [Remap budget]
// A loan saves memory and costs driver calls. A training step pays for a few, or finds last step's
// still mapped. Decoding with a growing cache never asks for the same size twice, and would pay on
// every token. So remapping has a budget, which the job's own work refills. Whatever is remapped
// beyond it is added to the slack: a new page costs as much as lending one, but only once.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "support/units.h"

namespace tessalloc {

// Counts in remapped bytes. The driver charges for each handle, so they count for more where pages
// are cut finely. Elsewhere the rate allows for the few small pages that any job has.
class RemapBudget {
 public:
  // Since the device was opened.
  struct Totals {
    size_t remapped_bytes = 0;
    size_t remapped_pages = 0;
    size_t allocated_bytes = 0;
    size_t allocations = 0;
  };

  // Call this before each request that may remap. Returns by how much the last one overdrew.
  size_t settle(const Totals& now, size_t peak, bool pages_are_fine) {
    const Totals before = std::exchange(seen_, now);
    const size_t bytes = now.remapped_bytes - before.remapped_bytes;
    const size_t pages = now.remapped_pages - before.remapped_pages;
    size_t spent = std::min(bytes, peak / kLargestShareOfOneLoan);
    if (pages_are_fine && pages > 0) spent = std::max(spent, spent / (bytes / pages) * kPricedPage);
    const size_t earned =
        saturating_sub(now.allocated_bytes, before.allocated_bytes) / kAllocatedBytesPerByte +
        saturating_sub(now.allocations, before.allocations) * kBytesPerAllocation;
    // A job may rearrange all of its memory once, as its first steps do, but not in a rush.
    return std::max(overdraw(debt_, spent, earned, peak),
                    overdraw(recent_debt_, spent, kRush * earned, peak / 4));
  }

 private:
  // One large loan is no habit.
  static constexpr size_t kLargestShareOfOneLoan = 16;
  // By the modelled costs, these keep remapping to about 1% of the time that it takes to write the
  // allocated bytes, and to launch the kernels that do so.
  static constexpr size_t kAllocatedBytesPerByte = 512;
  static constexpr size_t kBytesPerAllocation = 24 * kKiB;
  static constexpr size_t kRush = 16;               // times that rate
  static constexpr size_t kPricedPage = 20 * kMiB;  // the size for which that rate holds

  static size_t overdraw(size_t& debt, size_t spent, size_t earned, size_t credit) {
    // A peak that has fallen takes its debt along, or that would be counted as an overdraft.
    const size_t owed = saturating_sub(std::min(debt, credit) + spent, earned);
    debt = std::min(owed, credit);
    return owed - debt;
  }

  Totals seen_;
  size_t debt_ = 0;
  size_t recent_debt_ = 0;
};

}  // namespace tessalloc
