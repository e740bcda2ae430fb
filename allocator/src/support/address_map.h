#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "support/units.h"

namespace tessalloc {

// Non-zero addresses to pointers, with linear probing. Unlike std::unordered_map it does not call
// malloc for each entry.
template <class T>
class AddressMap {
 public:
  T* find(Address key) const { return cells_[probe(key)].value; }

  template <class Visit>
  void for_each(Visit&& visit) const {
    for (const Cell& cell : cells_) {
      if (cell.key) visit(*cell.value);
    }
  }

  // Makes the next insert unable to fail.
  void reserve_one() {
    if (size_ * kCellsPerEntry > mask_) grow();
  }

  void insert(Address key, T* value) {
    cells_[probe(key)] = {key, value};
    ++size_;
  }

  // Null if the key is absent.
  T* extract(Address key) {
    size_t gap = probe(key);
    T* value = cells_[gap].value;
    if (!value) return nullptr;
    // Shifting later entries back leaves no tombstones to slow a long job down.
    for (size_t at = (gap + 1) & mask_; cells_[at].key; at = (at + 1) & mask_) {
      if (((at - home(cells_[at].key)) & mask_) >= ((at - gap) & mask_)) {
        cells_[gap] = cells_[at];
        gap = at;
      }
    }
    cells_[gap] = {};
    --size_;
    return value;
  }

 private:
  struct Cell {
    Address key = 0;
    T* value = nullptr;
  };

  // Sparse, since each further probe is a mispredicted branch.
  static constexpr size_t kCellsPerEntry = 4;
  static constexpr unsigned kInitialBits = 12;

  size_t home(Address key) const { return ((key >> 9) * 0x9E3779B97F4A7C15ULL) >> shift_; }

  size_t probe(Address key) const {
    size_t at = home(key);
    while (cells_[at].key != key && cells_[at].key) at = (at + 1) & mask_;
    return at;
  }

  [[gnu::noinline]] void grow() {
    const auto old = std::exchange(cells_, std::vector<Cell>(cells_.size() * 2));
    mask_ = cells_.size() - 1;
    --shift_;
    for (const Cell& cell : old) {
      if (cell.key) cells_[probe(cell.key)] = cell;
    }
  }

  std::vector<Cell> cells_ = std::vector<Cell>(size_t{1} << kInitialBits);
  size_t mask_ = cells_.size() - 1;
  unsigned shift_ = 64 - kInitialBits;
  size_t size_ = 0;
};

}  // namespace tessalloc
