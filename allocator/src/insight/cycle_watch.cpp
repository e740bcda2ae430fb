#include "insight/cycle_watch.h"

#include <algorithm>
#include <utility>

#include "insight/collection.h"
#include "support/reentry.h"

namespace tessalloc {

size_t CycleWatch::live() {
  const BlockGuard guard(blocks_.locks.blocks);
  return blocks_.ledger.allocated_bytes();
}

size_t CycleWatch::before_refusal(size_t bytes) {
  const tessalloc_interpreter* python = blocks_.hooks.interpreter();
  if (!python || !python->collects_in_requests || Inside::now()) return 0;
  return bytes > holdings_.reserved() + holdings_.free_on_device() ? 0 : collect();
}

bool CycleWatch::is_due(size_t capacity) {
  const BlockGuard guard(blocks_.locks.blocks);
  const size_t now = blocks_.ledger.allocated_bytes();
  const size_t rise = saturating_sub(now, std::exchange(previous_, now));
  const size_t peak = blocks_.ledger.take_peak(Ledger::kSafePoint) + blocks_.ledger.private_bytes();
  if (!settled_) settled_ = now;
  return now > *settled_ + capacity / 64 && peak + 2 * rise + capacity / 16 > capacity;
}

size_t CycleWatch::at_safe_point() {
  const size_t obtainable = holdings_.reserved() + holdings_.presumably_free();
  return is_due(std::min({holdings_.limit(), holdings_.device_bytes(), obtainable})) ? collect()
                                                                                     : 0;
}

size_t CycleWatch::collect() {
  const tessalloc_interpreter* python = blocks_.hooks.interpreter();
  // A destructor could break a capture.
  if (!python || !blocks_.gpu.captures.may_do_anything()) return 0;
  const size_t before = live();
  const size_t notable = std::min(holdings_.limit(), holdings_.device_bytes()) / 100;
  if (!collect_cycles(*python, [&] { return live() + notable < before; })) return 0;
  const size_t after = live();
  const size_t freed = saturating_sub(before, after);
  if (freed > notable && !has_said_.exchange(true)) {
    warnings_.mention(
        "dead reference cycles held " + format_size(freed) +
        ", so Tessalloc ran gc.collect(), and will again when memory is short. An object "
        "that refers to itself, as through its own bound method, keeps its tensors until "
        "then.");
  }
  const BlockGuard guard(blocks_.locks.blocks);
  previous_ = after;
  settled_ = freed > notable ? after : std::max(after, settled_.value_or(0));
  return freed;
}

}  // namespace tessalloc
