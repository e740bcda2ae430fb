#include "pages/survey.h"

#include <algorithm>
#include <tuple>

namespace tessalloc {
namespace {

// A page that two streams may still be using is neither's to reuse at once.
Mark last_use_of(const Span& page, Stream& nobody) REQUIRES(block_lock) {
  Mark latest;
  page.for_each_block([&](const Block& part) REQUIRES(block_lock) {
    if (part.mark.finished()) return;
    const bool shared = latest.stream && latest.stream != part.mark.stream;
    latest = {shared ? &nobody : part.mark.stream, std::max(latest.tick, part.mark.tick)};
  });
  return latest;
}

// Adds the whole pages in each stretch of free blocks between the span's holes.
void add_idle_pages(const Span& span, PageTable& table, Stream& nobody, std::vector<IdlePage>& idle)
    REQUIRES(block_lock) {
  const size_t page_size = table.page_size();
  if (span.size() < page_size) return;
  const Address base = span.segment().base;
  const std::vector<Slot>& slots = table.slots(span.segment());
  const auto inside = [&](const Block* block) { return block && block->address < span.end; };
  for (Block* block = span.first; inside(block); block = block->above) {
    if (block->state == Block::kHole) continue;
    Block* holder = block;
    while (inside(block->above) && block->above->state == Block::kFree) block = block->above;
    const size_t first = round_up(holder->address - base, page_size) / page_size;
    const size_t end = (block->end() - base) / page_size;
    for (size_t index = first; index < end; ++index) {
      const Address begin = base + index * page_size;
      while (holder->end() <= begin) holder = holder->above;
      const Mark last_use = last_use_of({holder, begin, begin + page_size}, nobody);
      idle.push_back({slots[index].page, holder, end - first, last_use});
    }
  }
}

}  // namespace

Survey::Survey(const CommonHeaps& heaps, PageTable& table, Stream& nobody,
               const Heap::Usable& usable, size_t smallest_seed, bool for_spilling)
    : spilling(for_spilling) {
  for (Page& page : table.pages()) {
    page.idle = false;
    if (page.home || page.memory.on_host || !usable(page.last_use)) continue;
    idle.push_back({&page, nullptr, 0, page.last_use});
    ++spares;
  }
  for (const Heap& heap : heaps) {
    spans[heap.id()] = heap.spans(usable, smallest_seed);
    for (const Span& span : spans[heap.id()]) add_idle_pages(span, table, nobody, idle);
  }
  const auto left_alone = [&](const IdlePage& entry) {
    return entry.page->memory.on_host && !spilling;
  };
  idle.erase(std::remove_if(idle.begin(), idle.end(), left_alone), idle.end());
  for (const IdlePage& entry : idle) entry.page->idle = true;
}

size_t Survey::admit_spilled(PageTable& table, const Heap::Usable& usable, size_t count) {
  size_t admitted = 0;
  for (Page& page : table.pages()) {
    if (admitted == count || !page.memory.on_host || page.home || !usable(page.last_use)) continue;
    idle.push_back({&page, nullptr, 0, page.last_use});
    page.idle = true;
    ++admitted;
  }
  spares += admitted;
  return admitted;
}

bool better_donor(const IdlePage& a, const IdlePage& b) {
  const auto rank = [](const IdlePage& idle) {
    const Address run = idle.first ? idle.first->address : 0;
    const size_t index = idle.first ? idle.page->home->index : 0;
    return std::tuple(idle.run_pages, ~run, ~index, idle.page->memory.handle);
  };
  return rank(a) < rank(b);
}

}  // namespace tessalloc
