#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

namespace tessalloc {

// Recycles metadata through T's `next` member, so that a warm allocator never calls malloc.
// A taken object keeps the values it was given back with.
template <class T, size_t kChunk = 256>
class Recycler {
 public:
  T* take() {
    if (!unused_) grow();
    T* object = unused_;
    unused_ = object->next;
    return object;
  }

  void give(T* object) {
    object->next = unused_;
    unused_ = object;
  }

 private:
  using Chunk = std::array<T, kChunk>;

  [[gnu::noinline]] void grow() {
    chunks_.push_back(std::make_unique<Chunk>());
    for (T& object : *chunks_.back()) give(&object);
  }

  T* unused_ = nullptr;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

}  // namespace tessalloc
