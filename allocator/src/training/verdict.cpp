#include "training/verdict.h"

#include <algorithm>
#include <optional>

#include "support/units.h"

namespace tessalloc {
namespace {

struct Finding {
  tessalloc_verdict verdict;
  std::string evidence, cure;
};

size_t need(const Refusal& refusal) { return refusal.live + refusal.in_pools + refusal.bytes; }

Finding external(const Refusal& refusal, const std::string& change) {
  return {TESSALLOC_EXTERNAL,
          "Other processes or libraries hold " + format_size(refusal.others) + change +
              ", and the job's " + format_size(need(refusal)) + " would fit without them.",
          "See who with nvidia-smi, and stop them or use another GPU."};
}

// Every job leaves a percent or two between its blocks, which is not what killed it.
std::optional<Finding> as_fragmentation(const Refusal& refusal) {
  const size_t unusable = saturating_sub(refusal.ours, need(refusal));
  if (unusable <= std::max(refusal.ours / 32, 4 * refusal.unit)) return std::nullopt;
  return Finding{TESSALLOC_FRAGMENTATION,
                 "The job's " + format_size(need(refusal)) + " should have fitted into " +
                     format_size(refusal.ours) +
                     ", but the free memory lies between live blocks or is out of reach.",
                 "This should not happen. Try a smaller page_size and no segments:plain in "
                 "TESSALLOC_CONF, and send Tessalloc a trace from `tessalloc run --record`."};
}

std::optional<Finding> as_newcomer(const Refusal& refusal, size_t excess) {
  const size_t taken = saturating_sub(refusal.others, refusal.others_earlier);
  if (refusal.limited || taken < refusal.total / 50 || taken <= excess) return std::nullopt;
  if (need(refusal) > refusal.ours + taken) return std::nullopt;
  return external(refusal, ", " + format_size(taken) + " more than earlier in the job");
}

std::optional<Finding> as_growth(const Refusal& refusal, const Timeline& timeline, size_t excess) {
  const auto pile = timeline.pile();
  if (!pile || pile->rise < refusal.ours / 50 || pile->rise <= excess) return std::nullopt;
  return Finding{TESSALLOC_GROWTH,
                 "Live memory at the end of a step has risen by " + format_size(pile->rise) +
                     " over " + std::to_string(pile->steps) + " steps (" +
                     format_size(pile->rise / pile->steps) + " a step), mostly in " + pile->sizes +
                     ".",
                 "Find what keeps tensors from step to step, such as losses without .item() or "
                 "outputs without .detach().cpu(). More memory would only put this off."};
}

Finding after_some_steps(const Refusal& refusal, const Timeline& timeline) {
  const size_t usual = refusal.in_pools + timeline.last_floor() + timeline.usual_surge();
  const std::string needs = "This step needs at least " + format_size(need(refusal));
  if (need(refusal) <= usual + usual / 200) {
    return {TESSALLOC_UNDECIDED,
            needs + ", and asks for no more than earlier ones did. But " +
                format_size(timeline.last_floor()) +
                " was live when it began, and the job can have " + format_size(refusal.ours) + ".",
            "Look at what has stayed live since the steps that fitted, and at the memory limit."};
  }
  return {TESSALLOC_OUTLIER, needs + ", and the usual one " + format_size(usual) + ".",
          std::string("Cap, split or skip the largest batches, evaluation's included") +
              (refusal.can_spill ? ", or let them spill." : ".")};
}

Finding at_first(const Refusal& refusal, const Timeline& timeline) {
  const std::string figures =
      " needs at least " + format_size(need(refusal)) + ", and the job can have " +
      format_size(refusal.ours) +
      (need(refusal) <= refusal.ours ? ", less the gaps between its blocks." : ".");
  return {TESSALLOC_TOO_LARGE,
          (timeline.steps() == 0
               ? "No step has ended, so a leak would look the same. This moment"
               : "The job ran out of memory before it had finished two steps. This step") +
              figures,
          "If the memory grows with the batch, use a smaller one. Otherwise use lower precision, "
          "a smaller model or a larger GPU."};
}

Finding judge(const Refusal& refusal, const Timeline& timeline) {
  if (auto finding = as_fragmentation(refusal)) return *finding;
  // What this step needs beyond any recent one. The refusal cut it short, so this is a lower bound.
  const size_t surge = saturating_sub(refusal.live + refusal.bytes, timeline.last_floor());
  const size_t excess = saturating_sub(surge, timeline.largest_recent_surge());
  if (timeline.has_fitted()) {
    if (auto finding = as_newcomer(refusal, excess)) return *finding;
    if (auto finding = as_growth(refusal, timeline, excess)) return *finding;
  }
  // More than a CUDA context and its libraries take on any card worth training on.
  const bool crowded =
      !refusal.limited && refusal.others > refusal.total / 6 && need(refusal) <= refusal.total;
  if (crowded && (!timeline.has_fitted() || excess < refusal.others / 4))
    return external(refusal, "");
  return timeline.has_fitted() ? after_some_steps(refusal, timeline) : at_first(refusal, timeline);
}

}  // namespace

Explanation explain(const Refusal& refusal, const Timeline& timeline) {
  const Finding finding = judge(refusal, timeline);
  const size_t capacity =
      refusal.limited ? refusal.ours - refusal.spilled - refusal.offloaded : refusal.total;
  // Rounded up, so that the advice holds as it is printed.
  const size_t enough = round_up(capacity + refusal.shortfall, kGiB / 100);
  const size_t spill =
      round_up(refusal.spilled + refusal.shortfall + refusal.headroom_of_spill, kMiB) / kMiB;
  std::string text = "\nThis is " + timeline.position() +
                     ". Verdict: " + tessalloc_verdict_name(finding.verdict) + ". " +
                     finding.evidence + "\nCure: " + finding.cure;
  if (finding.verdict == TESSALLOC_GROWTH) return {finding.verdict, text};
  text += (refusal.limited ? "\nA limit of " : "\nA capacity of ") + format_size(enough);
  if (refusal.can_spill) text += ", or TESSALLOC_CONF=spill:" + std::to_string(spill) + "MiB,";
  return {finding.verdict,
          text +
              " would have served this request. That is a lower bound, since the rest of the "
              "step may need more."};
}

}  // namespace tessalloc

const char* tessalloc_verdict_name(int64_t verdict) {
  constexpr std::array<const char*, 7> kNames = {
      nullptr, "outlier", "growth", "too_large", "external", "fragmentation", "undecided"};
  return static_cast<uint64_t>(verdict) < kNames.size() ? kNames[static_cast<size_t>(verdict)]
                                                        : nullptr;
}
