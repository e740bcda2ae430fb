#include "device/refusals.h"

#include <algorithm>
#include <sstream>

#include "support/error.h"

namespace tessalloc {

size_t Refusals::allocated_bytes() {
  const BlockGuard guard(locks_.blocks);
  return ledger_.allocated_bytes();
}

void Refusals::throw_out_of_memory(size_t bytes, const std::string& cause, bool common) {
  const size_t available = holdings_.free_on_device();
  const GrowthGuard growing(locks_.growth);
  Refusal refusal = gather_facts(bytes, available);
  refusal.can_spill = common && memory_.is_paged();
  refusal.headroom_of_spill = headroom_of_spill_;
  std::string text = describe(refusal, bytes, available);
  if (!cause.empty()) text += ' ' + cause + '.';
  throw Error(TESSALLOC_OUT_OF_MEMORY, text + judge(refusal, bytes).text);
}

Refusal Refusals::gather_facts(size_t bytes, size_t available) {
  Refusal refusal{};
  refusal.bytes = std::min(bytes, kLargestSize);
  refusal.total = holdings_.device_bytes();
  refusal.unit = memory_.unit();
  // The extra unit is for a small block's slab or a large one's ragged end.
  refusal.shortfall =
      refusal.unit + saturating_sub(round_up(refusal.bytes, refusal.unit),
                                    round_down(memory_.largest_available(), refusal.unit));
  const size_t reachable = std::min(refusal.total, holdings_.reserved() + available);
  refusal.spilled = holdings_.spilled();
  refusal.limited = holdings_.limit() < reachable;
  refusal.ours = std::min(holdings_.limit(), reachable) + refusal.spilled;
  refusal.others = refusal.total - reachable;

  const BlockGuard guard(locks_.blocks);
  refusal.in_pools = pools_.reserved_bytes();
  refusal.offloaded = ledger_.away_bytes();
  refusal.live = ledger_.common_bytes() + refusal.offloaded;
  refusal.ours += refusal.offloaded;
  refusal.others_earlier = steps_.fewest_others();
  return refusal;
}

Explanation Refusals::judge(const Refusal& refusal, size_t bytes) {
  const BlockGuard guard(locks_.blocks);
  Explanation explanation = explain(refusal, steps_.timeline());
  tallies_.add(Tallies::kOoms);
  verdict_ = explanation.verdict;
  steps_.note_refusal();
  journal_.trace(TraceWriter::kCapacity, refusal.ours - refusal.spilled - refusal.offloaded);
  journal_.trace(TraceWriter::kRefusal, std::min(bytes, TraceWriter::kLargestNumber), verdict_);
  if (const tessalloc_interpreter* python = journal_.interpreter()) {
    const Birth birth = journal_.note_refused(*python, refusal.bytes);
    const std::shared_ptr<Situation> found = situation(refusal);
    found->figures.request = {0,           refusal.bytes, journal_.allocations(),
                              birth.stack, birth.step,    refusal.live,
                              birth.flags};
    found->figures.shortfall_bytes = refusal.shortfall;
    found->figures.verdict = verdict_;
    latest_ = found;
  }
  return explanation;
}

std::shared_ptr<Situation> Refusals::situation(const Refusal& refusal) {
  constexpr size_t kMostBlocks = 16384;
  auto found = std::make_shared<Situation>();
  tessalloc_situation& figures = found->figures;
  figures.live_bytes = ledger_.allocated_bytes();
  figures.pool_bytes = refusal.in_pools;
  figures.available_bytes = refusal.ours;
  figures.other_bytes = refusal.others;
  figures.sample_bytes = journal_.origins().sample_bytes();
  figures.allocations = journal_.allocations();
  figures.steps = steps_.timeline().steps();
  const bool only_noted = ledger_.allocated_blocks() > kMostBlocks;
  ledger_.for_each_live([&](const Block& block) {
    const Birth& birth = block.birth;
    if (only_noted && birth.stack == 0 && block.size < figures.sample_bytes) return;
    uint64_t flags = birth.flags;
    if (segment_of(block).heap >= kHeaps) flags |= TESSALLOC_IN_POOL;
    if (block.exported) flags |= TESSALLOC_EXPORTED;
    found->blocks.push_back({block.address, block.size, block.number, birth.stack, birth.step,
                             uint64_t{birth.level} << Birth::kLevelShift, flags});
  });
  figures.blocks = found->blocks.size();
  return found;
}

std::shared_ptr<const Situation> Refusals::at_latest() {
  const BlockGuard guard(locks_.blocks);
  return latest_;
}

std::shared_ptr<const Situation> Refusals::now() {
  const size_t available = holdings_.free_on_device();
  const GrowthGuard growing(locks_.growth);
  const Refusal facts = gather_facts(0, available);
  const BlockGuard guard(locks_.blocks);
  return situation(facts);
}

std::string Refusals::text(uint64_t number) {
  const BlockGuard guard(locks_.blocks);
  return journal_.origins().text(number);
}

void Refusals::remark(const std::string& text) {
  const BlockGuard guard(locks_.blocks);
  journal_.trace_remark(text);
}

std::string Refusals::describe(const Refusal& refusal, size_t bytes, size_t available) {
  const size_t reserved = holdings_.reserved();
  const size_t allocated = allocated_bytes();
  // Tools match on PyTorch's wording of the first sentences.
  std::ostringstream text;
  text << "CUDA out of memory. Tried to allocate "
       << (bytes >> 60 ? "more than 1EB memory" : format_size(bytes)) << ". GPU " << device_
       << " has a total capacity of " << format_size(refusal.total) << " of which "
       << format_size(available) << " is free. ";
  if (holdings_.limit() < refusal.total) text << format_size(holdings_.limit()) << " allowed; ";
  text << "Tessalloc holds " << format_size(reserved);
  if (refusal.spilled > 0) text << " and " << format_size(refusal.spilled) << " on the host";
  text << ", of which " << format_size(allocated) << " is allocated. ";
  if (refusal.in_pools > 0) {
    text << "Private pools (CUDA graphs, MemPool) keep " << format_size(refusal.in_pools) << ". ";
  }
  text << format_size(refusal.others)
       << " is held by the CUDA context, other libraries or other processes.";
  if (captures_.is_any_seen() && reserved > allocated + refusal.bytes) {
    text
        << " A CUDA graph is being captured, so some cached memory cannot be reused until it ends.";
  }
  return text.str();
}

}  // namespace tessalloc
