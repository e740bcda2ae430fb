#include "blocks/arenas.h"

#include <utility>

namespace tessalloc {

Block* Arenas::take_from_new_slab(Block* memory, size_t size) {
  Slab* slab = slabs_.take();
  *slab = {memory, nullptr, 0, &arena_of(*memory->mark.stream, size)};
  for (Address end = memory->end(); end > memory->address; end -= size) {
    Block* cell = cells_.take();
    cell->address = end - size;
    cell->size = size;
    cell->mark = memory->mark;
    cell->slab = slab;
    cell->next = std::exchange(slab->free_cells, cell);
  }
  slab->arena->push_front(slab);
  return take_cell(slab);
}

Block* Arenas::take_at(Address address, size_t size, Stream& stream) {
  if (size > kLargestCell) return nullptr;
  for (Slab* slab = arena_of(stream, size).front(); slab; slab = slab->next) {
    Block** link = &slab->free_cells;
    while (*link && (*link)->address != address) link = &(*link)->next;
    if (!*link) continue;
    Block* cell = std::exchange(*link, (*link)->next);
    cell->next = std::exchange(slab->free_cells, cell);
    return take_cell(slab);
  }
  return nullptr;
}

bool Arenas::dissolve_empty_slabs() {
  bool any = false;
  for (; keepers_; keepers_ = keepers_->next_keeper) {
    keepers_->may_keep_empty_slab = false;
    for (Slab* next = keepers_->front(); next;) {
      Slab* slab = std::exchange(next, next->next);
      if (slab->live_cells > 0) continue;
      dissolve(slab);
      any = true;
    }
  }
  return any;
}

void Arenas::add_stream(const Stream& stream) {
  streams_.resize(std::max(streams_.size(), stream.index() + 1));
  streams_[stream.index()] = std::make_unique<Classes>();
}

void Arenas::dissolve(Slab* slab) {
  slab->arena->remove(slab);
  for (Block* cell = slab->free_cells; cell;) cells_.give(std::exchange(cell, cell->next));
  heap_.give(slab->memory);
  slabs_.give(slab);
}

}  // namespace tessalloc
