#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "blocks/block.h"
#include "blocks/heap.h"
#include "support/intrusive_list.h"
#include "support/recycler.h"

namespace tessalloc {

// The slabs of one stream and size class that have a free cell.
struct Arena : IntrusiveList<Slab> {
  bool may_keep_empty_slab = false;
  Arena* next_keeper = nullptr;
};

// A block of the small heap, cut into equal cells for one stream.
struct Slab {
  Block* memory = nullptr;
  Block* free_cells = nullptr;
  size_t live_cells = 0;
  Arena* arena = nullptr;
  Slab* prev = nullptr;
  Slab* next = nullptr;
};

// For each stream, one arena for each multiple of the alignment up to 32 KiB. Such fine classes
// round nothing up; above them the heap fits sizes exactly.
class Arenas {
 public:
  static constexpr size_t kLargestCell = 32 * kKiB;

  explicit Arenas(Heap& heap) : heap_(heap) {}

  // Small enough that one survivor in each class pins little.
  static size_t slab_size(size_t cell_size) {
    return cell_size * std::min<size_t>(64, 256 * kKiB / cell_size);
  }

  // Null if the arena is full and the heap has no block of the stream's for a new slab.
  Block* take(size_t size, Stream& stream) REQUIRES(block_lock) {
    Slab* slab = arena_of(stream, size).front();
    if (slab) return take_cell(slab);
    Block* memory = heap_.take(slab_size(size), stream);
    return memory ? take_from_new_slab(memory, size) : nullptr;
  }

  Block* take_from_new_slab(Block* memory, size_t size) REQUIRES(block_lock);

  void give(Block* cell) REQUIRES(block_lock) {
    Slab* slab = cell->slab;
    if (!slab->free_cells) slab->arena->push_front(slab);
    cell->next = slab->free_cells;
    slab->free_cells = cell;
    slab->memory->mark.tick = std::max(slab->memory->mark.tick, cell->mark.tick);
    if (--slab->live_cells > 0) return;
    if (slab->prev || slab->next) return dissolve(slab);
    // An arena keeps its last slab, or a lone temporary would build and dissolve one each time.
    if (!std::exchange(slab->arena->may_keep_empty_slab, true)) {
      slab->arena->next_keeper = std::exchange(keepers_, slab->arena);
    }
  }

  // A slab's free cell of just this address and size, or null. Takes linear time.
  Block* take_at(Address address, size_t size, Stream& stream) REQUIRES(block_lock);

  // True if there were any.
  bool dissolve_empty_slabs() REQUIRES(block_lock);

 private:
  using Classes = std::array<Arena, kLargestCell / kAlignment>;

  Arena& arena_of(const Stream& stream, size_t size) {
    if (stream.index() >= streams_.size() || !streams_[stream.index()]) add_stream(stream);
    return (*streams_[stream.index()])[size / kAlignment - 1];
  }
  void add_stream(const Stream& stream);

  static Block* take_cell(Slab* slab) {
    Block* cell = slab->free_cells;
    slab->free_cells = cell->next;
    ++slab->live_cells;
    if (!slab->free_cells) slab->arena->remove(slab);
    return cell;
  }

  void dissolve(Slab* slab) REQUIRES(block_lock);

  Heap& heap_;
  std::vector<std::unique_ptr<Classes>> streams_;
  Arena* keepers_ = nullptr;
  Recycler<Slab> slabs_;
  Recycler<Block> cells_;
};

}  // namespace tessalloc
