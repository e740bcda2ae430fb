#pragma once

#include <optional>

#include "pages/page_table.h"
#include "pages/survey.h"

namespace tessalloc {

// Which idle pages may be moved into a window's holes.
enum class Donors : uint8_t { kSpare, kAnyIdle };

inline bool can_donate(const Page& page, Donors donors) {
  return page.idle && (donors == Donors::kAnyIdle || !page.home);
}

// Whether an alias can become its page's home again, without a driver call.
inline bool can_return(const Slot& slot, Donors donors) {
  return slot.page && slot.accessible && can_donate(*slot.page, donors);
}

// As a number of pages.
constexpr size_t kUnlimited = SIZE_MAX / 2;

// Addresses for a request, among free blocks and holes.
struct Window {
  Span span;  // the request, and the rest of its last page if that is a hole
  Donors donors = Donors::kSpare;
  size_t new_pages = 0;  // what the donors fall short by
};

// The cheapest window for `size` bytes, counting driver calls and pages taken up.
std::optional<Window> find_window(size_t size, HeapId heap, Donors donors, size_t most_new_pages,
                                  bool may_unmap, const Survey& survey, PageTable& table)
    REQUIRES(growth_lock, block_lock);

}  // namespace tessalloc
