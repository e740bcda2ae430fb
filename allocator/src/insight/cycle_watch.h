#pragma once

#include <atomic>
#include <optional>

#include "blocks/blocks.h"
#include "mapping/holdings.h"
#include "support/warning.h"

namespace tessalloc {

// Decides when dead cycles are collected for one device. See Note [Collecting cycles]. Each
// function returns the bytes that were freed.
class CycleWatch {
 public:
  CycleWatch(Blocks& blocks, const Holdings& holdings, const DeviceWarnings& warnings)
      : blocks_(blocks), holdings_(holdings), warnings_(warnings) {}

  size_t before_refusal(size_t bytes) EXCLUDES(growth_lock, block_lock);
  // Between two operators. It collects if the live bytes have risen and the next step may not fit,
  // since a request of the backward pass is on autograd's thread, and cannot collect.
  size_t at_safe_point() EXCLUDES(growth_lock, block_lock);
  size_t collect() EXCLUDES(growth_lock, block_lock);

 private:
  size_t live() EXCLUDES(block_lock);
  bool is_due(size_t capacity) EXCLUDES(block_lock);

  Blocks& blocks_;
  const Holdings& holdings_;
  const DeviceWarnings& warnings_;
  // The live bytes at the previous safe point, and a level that is known to be no garbage.
  size_t previous_ GUARDED_BY(block_lock) = 0;
  std::optional<size_t> settled_ GUARDED_BY(block_lock);
  std::atomic<bool> has_said_{false};
};

}  // namespace tessalloc
