#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace tessalloc {

// Blocks of about one size that have been added. If there are none, blocks are getting larger.
struct Gain {
  size_t count = 0, size = 0;
};

// Live blocks by their sizes' powers of two.
class SizeCensus {
 public:
  void add(size_t size) {
    Class& entry = classes_[static_cast<size_t>(63 - __builtin_clzll(size))];
    ++entry.count;
    entry.bytes += static_cast<int64_t>(size);
  }

  // Of the size class that grew most.
  Gain growth_since(const SizeCensus& earlier, size_t rise) const {
    auto grown = classes_;
    for (size_t i = 0; i < grown.size(); ++i) {
      grown[i].count -= earlier.classes_[i].count;
      grown[i].bytes -= earlier.classes_[i].bytes;
    }
    // A class that gained a block or two may only hold one batch's results.
    int64_t piled = 0;
    for (const Class& entry : grown) piled += entry.count > 2 ? entry.bytes : 0;
    for (Class& entry : grown) {
      if (entry.count <= 2 && piled > static_cast<int64_t>(rise / 2)) entry = {};
    }
    const Class most =
        *std::max_element(grown.begin(), grown.end(),
                          [](const Class& a, const Class& b) { return a.bytes < b.bytes; });
    if (most.count <= 0 || most.bytes <= 0) return {};
    return {static_cast<size_t>(most.count), static_cast<size_t>(most.bytes / most.count)};
  }

 private:
  struct Class {
    int64_t count = 0, bytes = 0;
  };

  std::array<Class, 64> classes_ = {};
};

}  // namespace tessalloc
