#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "support/units.h"

namespace tessalloc {

// Live blocks by their sizes' powers of two.
class SizeCensus {
 public:
  void add(size_t size) {
    Class& entry = classes_[static_cast<size_t>(63 - __builtin_clzll(size))];
    ++entry.count;
    entry.bytes += static_cast<int64_t>(size);
  }

  // "40 more blocks of about 2.00 MiB", for the one or two classes that grew most.
  std::string growth_since(const SizeCensus& earlier, size_t rise) const {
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
    std::sort(grown.begin(), grown.end(),
              [](const Class& a, const Class& b) { return a.bytes > b.bytes; });
    const bool second_matters = 4 * grown[1].bytes > grown[0].bytes;
    return describe(grown[0]) + (second_matters ? " and " + describe(grown[1]) : "");
  }

 private:
  struct Class {
    int64_t count = 0, bytes = 0;
  };

  static std::string describe(const Class& grown) {
    if (grown.count <= 0 || grown.bytes <= 0) return "blocks that keep getting larger";
    return std::to_string(grown.count) +
           (grown.count > 1 ? " more blocks of about " : " more block of ") +
           format_size(static_cast<size_t>(grown.bytes / grown.count));
  }

  std::array<Class, 64> classes_ = {};
};

}  // namespace tessalloc
