#include "pages/window_search.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace tessalloc {
namespace {

// A window costs one for each page that it maps, for each that it takes up, and for leaving a gap
// below itself. Unmapping costs more, since it may stall the host and forfeits an alias.
constexpr size_t kUnmapCost = 8;

enum SlotKind : uint8_t {
  kShared,        // backed by a page that holds something else too
  kHome,          // backed by an idle page
  kAlias,         // its page is idle and can come back
  kPendingAlias,  // the same, but the address could not be unmapped yet
  kEmpty,
  kOccupied,  // an alias that has to be unmapped first
  kBlocked,   // the same, with work pending on it; or on the host, for a request that is not
              // spilling
  kKinds,
};

// Counts what the slots under a window are, as it slides up a span.
class SlidingWindow {
 public:
  SlidingWindow(const Span& span, PageTable& table, Donors donors, bool spilling)
      : span_(span),
        table_(table),
        slots_(table.slots(span.segment())),
        donors_(donors),
        spilling_(spilling) {
    first_ = end_ = index_of(span.begin);
  }
  ~SlidingWindow() {
    while (first_ < end_) count(first_++, -1);
  }
  SlidingWindow(const SlidingWindow&) = delete;
  SlidingWindow& operator=(const SlidingWindow&) = delete;

  size_t index_of(Address at) const { return (at - span_.segment().base) / table_.page_size(); }
  Address start_of(size_t index) const { return table_.address({&span_.segment(), index}); }
  // Beyond it every window is alike.
  size_t first_never_mapped() const { return slots_.size(); }

  void cover(size_t first, size_t end) REQUIRES(block_lock) {
    while (end_ < end) count(end_++, 1);
    while (first_ < first) count(first_++, -1);
  }

  size_t pins() const { return end_ - first_ - kinds_[kShared]; }
  size_t maps() const { return pins() - distinct_pages_; }
  size_t unmaps() const { return kinds_[kOccupied] + repeats(); }
  size_t holes() const { return pins() - kinds_[kHome]; }
  bool is_hole(size_t index) const REQUIRES(block_lock) { return kind_of(index) > kHome; }
  bool possible() const { return !kinds_[kBlocked] && !(repeats() && kinds_[kPendingAlias]); }

 private:
  // A page can serve only one of its addresses; the others have to be unmapped.
  size_t repeats() const {
    return kinds_[kHome] + kinds_[kAlias] + kinds_[kPendingAlias] - distinct_pages_;
  }

  SlotKind kind_of(size_t index) const REQUIRES(block_lock) {
    if (const Page* page = index < slots_.size() ? slots_[index].page : nullptr;
        page && page->memory.on_host && !spilling_ &&
        page->home == Place{&span_.segment(), index}) {
      return kBlocked;
    }
    if (start_of(index) < span_.begin || start_of(index + 1) > span_.end) return kShared;
    if (index >= slots_.size() || !slots_[index].page) return kEmpty;
    const Slot& slot = slots_[index];
    if (slot.page->home == Place{&span_.segment(), index}) return kHome;
    const bool finished = slot.last_use.finished();
    if (can_return(slot, donors_)) return finished ? kAlias : kPendingAlias;
    return finished ? kOccupied : kBlocked;
  }

  void count(size_t index, int change) REQUIRES(block_lock) {
    const SlotKind kind = kind_of(index);
    kinds_[kind] += static_cast<size_t>(change);
    if (kind != kHome && kind != kAlias && kind != kPendingAlias) return;
    size_t& times = slots_[index].page->times_in_window;
    distinct_pages_ -= times > 0;
    times += static_cast<size_t>(change);
    distinct_pages_ += times > 0;
  }

  const Span& span_;
  const PageTable& table_;
  const std::vector<Slot>& slots_;
  Donors donors_;
  bool spilling_;
  size_t first_;
  size_t end_;
  std::array<size_t, kKinds> kinds_ = {};
  size_t distinct_pages_ = 0;
};

}  // namespace

std::optional<Window> find_window(size_t size, HeapId heap, Donors donors, size_t most_new_pages,
                                  bool may_unmap, const Survey& survey, PageTable& table) {
  std::optional<Window> best;
  std::tuple<size_t, size_t, Address> best_rank;
  for (const Span& span : survey.spans[heap]) {
    if (span.size() < size) continue;
    SlidingWindow slots(span, table, donors, survey.spilling);
    for (size_t first = slots.index_of(span.begin); first <= slots.first_never_mapped(); ++first) {
      const Address begin = std::max(span.begin, slots.start_of(first));
      if (begin + size > span.end) break;
      const size_t end = slots.index_of(begin + size - 1) + 1;
      slots.cover(first, end);
      const size_t new_pages = donors == Donors::kSpare
                                   ? saturating_sub(slots.holes(), survey.spares)
                                   : saturating_sub(slots.pins(), survey.idle.size());
      if (!slots.possible() || new_pages > most_new_pages) continue;
      if (!may_unmap && slots.unmaps() > 0) continue;

      const size_t cost =
          slots.maps() + slots.pins() + (begin == span.begin ? 0 : 1) + kUnmapCost * slots.unmaps();
      const std::tuple rank(cost, span.size(), begin);
      if (best && rank >= best_rank) continue;
      best_rank = rank;
      const Address stop = slots.is_hole(end - 1) ? slots.start_of(end) : begin + size;
      best = {{span.first, begin, stop}, donors, new_pages};
    }
  }
  return best;
}

}  // namespace tessalloc
