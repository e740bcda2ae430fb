#include "device/ledger.h"

namespace tessalloc {

void Ledger::report(tessalloc_action action, const Block& block) const {
  state_.journal.report(action, block.address, block.requested, block.mark.stream,
                        segment_of(block).owner->pool());
}

tessalloc_stats Ledger::stats() const {
  tessalloc_stats out{};
  allocated_blocks_.read(out.allocated_blocks);
  allocated_bytes_.read(out.allocated_bytes);
  active_blocks_.read(out.active_blocks);
  active_bytes_.read(out.active_bytes);
  requested_bytes_.read(out.requested_bytes);
  state_.reserved_handles.read(out.reserved_handles);
  state_.reserved_bytes.read(out.reserved_bytes);
  const Tallies& tallies = state_.tallies;
  out.driver_calls = static_cast<int64_t>(tallies.driver_calls);
  out.remapped_bytes = static_cast<int64_t>(tallies.remapped_bytes);
  out.unmapped_bytes = static_cast<int64_t>(tallies.unmapped_bytes);
  out.host_waits = static_cast<int64_t>(tallies.host_waits);
  out.device_syncs = static_cast<int64_t>(tallies.device_syncs);
  out.cache_flushes = static_cast<int64_t>(tallies.cache_flushes);
  out.ooms = static_cast<int64_t>(tallies.ooms);
  std::array<tessalloc_gauge, TESSALLOC_POOLS> spilled = {};
  state_.spilled_bytes.read(spilled.data());
  out.spilled_bytes = spilled[TESSALLOC_ALL];
  out.spills = static_cast<int64_t>(tallies.spills);
  out.returned_bytes = static_cast<int64_t>(tallies.returned_bytes);
  out.released_bytes = static_cast<int64_t>(tallies.released_bytes);
  return out;
}

}  // namespace tessalloc
