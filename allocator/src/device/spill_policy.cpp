#include "device/spill_policy.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "os/this_process.h"
#include "support/error.h"

namespace tessalloc {
namespace {

constexpr const char* kPlainCannotSpill = "plain segments cannot spill";

// A convolution asks for its cuDNN workspace, catches the OOM, and tries a plan that needs less.
// Spilled, that workspace would make it slow for good. Nothing marks the request, so the innermost
// function on the stack that the adapter has described decides.
bool can_caller_do_without(const CallerWords& words) {
  if (words.optional.empty()) return false;
  for (const std::string_view name : os::calling_functions()) {
    const auto is_in_name = [&](const std::string& word) {
      return name.find(word) != std::string_view::npos;
    };
    if (std::any_of(words.needed.begin(), words.needed.end(), is_in_name)) return false;
    if (std::any_of(words.optional.begin(), words.optional.end(), is_in_name)) return true;
  }
  return false;
}

}  // namespace

void SpillPolicy::check(Driver& driver, size_t granularity) {
  if (!budgets_.may_spill()) return;
  const GrowthGuard growing(locks_.growth);
  try {
    if (!memory_.is_paged()) throw Error(TESSALLOC_UNSUPPORTED, kPlainCannotSpill);
    if (const auto page = driver.create_host_page(granularity)) driver.release_page(*page);
  } catch (const Error& error) {
    warnings_.say(std::string("spill is set but will not work: ") + error.what());
  }
}

bool SpillPolicy::may_spill() const {
  if (!budgets_.may_spill() || can_caller_do_without(hooks_.caller_words())) return false;
  const tessalloc_hooks hooks = hooks_.get();
  return !hooks.may_spill || hooks.may_spill(hooks.context) != 0;
}

std::string SpillPolicy::position() {
  const BlockGuard guard(locks_.blocks);
  return steps_.timeline().position();
}

Block* SpillPolicy::spill(Request request) {
  if (!may_spill()) return nullptr;
  request.range = kLargeRange;
  if (holdings_.spilled() == 0) {
    // A capture that is under way does not count as earlier, since it may yet use the block.
    captures_before_spill_ = work_.captures().ever_seen();
    captures_before_spill_ -= work_.captures().is_any_seen() ? 1 : 0;
  }
  Block* block = nullptr;
  try {
    Paging* paging = memory_.paging();
    if (!paging) throw Error(TESSALLOC_UNSUPPORTED, kPlainCannotSpill);
    block = paging->on_host.supply(request, budgets_.spill());
  } catch (const Error& error) {
    if (error.status() == TESSALLOC_DRIVER_ERROR) throw;
    throw Error(TESSALLOC_OUT_OF_MEMORY, std::string("It could not spill: ") + error.what());
  }
  tallies_.add(Tallies::kSpills);
  if (!std::exchange(warned_of_spill_, true)) {
    warnings_.say("the device is full in " + position() +
                  ", so requests spill to host memory, up to " + format_size(budgets_.spill()) +
                  ". Such steps run slowly. tessalloc.stats() counts them.");
  }
  return block;
}

const char* SpillPolicy::obstacle(const ReturnTerms& terms) {
  constexpr const char* kOtherThread = "another thread might write to them during the move";
  if (work_.captures().ever_seen() != captures_before_spill_)
    return "a CUDA graph may have captured them";
  // This comes first, since a thread that is still running could give the device new work.
  if (!terms.is_exclusive()) return kOtherThread;
  for (const int device : mapper_.accessors()) {
    PendingWork& work = terms.work_of_device(device);
    if (work.captures().may_hide() || work.in_capture(nullptr))
      return "a CUDA graph may be being captured";
    if (!(terms.may_wait ? work.drain() : work.is_idle()))
      return "the GPU was not known to be idle";
  }
  // A callback at the end of that work may have woken a thread.
  return terms.is_exclusive() ? nullptr : kOtherThread;
}

void SpillPolicy::bring_back(const ReturnTerms& terms) {
  if (holdings_.spilled() == 0) return;
  // If the lock is taken, another thread is allocating.
  locks_.growth.run_if_free([&]() REQUIRES(growth_lock) {
    Paging* paging = memory_.paging();
    const size_t in_use = paging ? paging->on_host.bytes_in_use() : 0;
    if (in_use == 0) return;
    const char* reason = obstacle(terms);
    if (!reason) {
      reclaimer_.gather(nullptr, true);
      paging->on_host.move_to_device(holdings_.limit(), headroom_);
    } else if (!std::exchange(warned_of_staying_, true)) {
      warnings_.say(
          format_size(in_use) + " of tensors stay spilled, and slow, because " + reason +
          ". They move back when that is safe. tessalloc.return_spilled() waits for the GPU "
          "and moves them, at a point where you know that no other thread uses it.");
    }
  });
}

}  // namespace tessalloc
