#include "mapping/holdings.h"

namespace tessalloc {

void Holdings::add_reserved(SizeRange range, size_t bytes, Gauge* pool_share) {
  const BlockGuard guard(lock_);
  if (pool_share) pool_share->add(range, bytes);
  handles_.add(range, 1);
  reserved_.add(range, bytes);
  note_reserved();
}

void Holdings::remove_reserved(SizeRange range, size_t bytes, Gauge* pool_share) {
  const BlockGuard guard(lock_);
  if (pool_share) pool_share->remove(range, bytes);
  handles_.remove(range, 1);
  reserved_.remove(range, bytes);
  note_reserved();
}

void Holdings::move_reserved(SizeRange from, SizeRange to, size_t bytes) {
  handles_.move(from, to, 1);
  reserved_.move(from, to, bytes);
}

void Holdings::add_spilled(size_t bytes) {
  const BlockGuard guard(lock_);
  spilled_.add(kLargeRange, bytes);
  note_spilled();
}

void Holdings::remove_spilled(size_t bytes) {
  const BlockGuard guard(lock_);
  spilled_.remove(kLargeRange, bytes);
  note_spilled();
}

void Holdings::note_reserved() {
  reserved_now_ = reserved_.current();
  journal_.note(Event::kReserved, reserved_.current());
}

void Holdings::note_spilled() {
  spilled_now_ = spilled_.current();
  journal_.note(Event::kSpilled, spilled_.current());
}

void Holdings::read(tessalloc_stats& out) const {
  handles_.read(out.reserved_handles);
  reserved_.read(out.reserved_bytes);
  std::array<tessalloc_gauge, TESSALLOC_SIZE_RANGES> spilled = {};
  spilled_.read(spilled.data());
  out.spilled_bytes = spilled[TESSALLOC_ALL];
}

void Holdings::read(tessalloc_lifetime& out) const {
  out.capacity_bytes = static_cast<int64_t>(std::min(limit(), device_bytes_));
  out.peak_reserved_bytes = reserved_.lifetime_peak();
  out.peak_spilled_bytes = spilled_.lifetime_peak();
}

}  // namespace tessalloc
