#include "device/out_of_memory.h"

#include <algorithm>
#include <sstream>

#include "support/error.h"
#include "training/verdict.h"

namespace tessalloc {

void throw_out_of_memory(Device& device, size_t bytes, const std::string& cause) {
  const size_t total = device.traits.total_bytes;
  const size_t limit = device.limit;
  const size_t available = device.driver.available_bytes();
  Refusal refusal{};
  refusal.bytes = std::min(bytes, kLargestSize);
  refusal.total = total;
  {
    const Growing growing(device);
    refusal.unit = device.backing->unit(limit);
    // One unit more, for a small block's slab or a large one's ragged end.
    refusal.shortfall =
        refusal.unit +
        saturating_sub(round_up(refusal.bytes, refusal.unit),
                       round_down(device.backing->largest_available(limit), refusal.unit));
  }

  std::unique_lock lock(device.lock);
  const size_t reserved = device.reserved_bytes.current();
  const size_t allocated = device.ledger.allocated_bytes();
  device.pools.for_each([&](PrivatePool& pool) { refusal.in_pools += pool.reserved().current(); });
  refusal.live = device.ledger.common_bytes();
  refusal.spilled = device.spilled_bytes.current();
  refusal.limited = limit < std::min(total, reserved + available);
  refusal.ours = std::min({limit, total, reserved + available}) + refusal.spilled;
  refusal.others = saturating_sub(total, available + reserved);
  refusal.others_earlier = device.fewest_others;
  const Explanation explanation = explain(refusal, device.timeline);
  ++device.tallies.ooms;
  device.verdict = explanation.verdict;
  device.timeline.note_refusal();
  device.journal.record(Recorder::kCapacity, refusal.ours - refusal.spilled);
  device.journal.record(Recorder::kRefusal, std::min(bytes, Recorder::kLargestNumber),
                        explanation.verdict);
  lock.unlock();

  // Tools match on PyTorch's wording of the first sentences.
  std::ostringstream text;
  text << "CUDA out of memory. Tried to allocate "
       << (bytes >> 60 ? "more than 1EB memory" : format_size(bytes)) << ". GPU " << device.device
       << " has a total capacity of " << format_size(total) << " of which "
       << format_size(available) << " is free. ";
  if (limit < total) text << format_size(limit) << " allowed; ";
  text << "Tessalloc holds " << format_size(reserved);
  if (refusal.spilled > 0) text << " and " << format_size(refusal.spilled) << " on the host";
  text << ", of which " << format_size(allocated) << " is allocated. ";
  if (refusal.in_pools > 0) {
    text << "Private pools (CUDA graphs, MemPool) keep " << format_size(refusal.in_pools) << ". ";
  }
  text << format_size(refusal.others)
       << " is held by the CUDA context, other libraries or other processes.";
  if (device.driver.is_any_capture_seen() && reserved > allocated + refusal.bytes) {
    text
        << " A CUDA graph is being captured, so some cached memory cannot be reused until it ends.";
  }
  if (!cause.empty()) text << ' ' << cause << '.';
  throw Error(TESSALLOC_OUT_OF_MEMORY, text.str() + explanation.text);
}

}  // namespace tessalloc
