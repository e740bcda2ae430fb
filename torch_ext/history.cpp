#include "history.h"

#include <c10/cuda/CUDAFunctions.h>

#include <array>
#include <iostream>
#include <utility>

namespace tessalloc::torch_ext {
namespace {

using caching::RecordContext;
using caching::TraceEntry;

// By tessalloc_action.
constexpr std::array kActions = {TraceEntry::ALLOC,          TraceEntry::FREE_REQUESTED,
                                 TraceEntry::FREE_COMPLETED, TraceEntry::SEGMENT_ALLOC,
                                 TraceEntry::SEGMENT_FREE,   TraceEntry::SEGMENT_MAP,
                                 TraceEntry::SEGMENT_UNMAP};

thread_local const Stack* stack_of_call = nullptr;

// Tensors are still freed after a thread's objects have been destroyed.
struct ThreadNotes {
  ~ThreadNotes() { gone = true; }
  std::vector<std::string> compile_contexts;
  std::string user_metadata;
  static inline thread_local bool gone = false;
};
thread_local ThreadNotes notes;

template <class Entry>
void push_bounded(std::deque<Entry>& entries, Entry entry, size_t most) {
  entries.push_back(std::move(entry));
  while (entries.size() > most) entries.pop_front();
}

Stack find(const std::unordered_map<const void*, Stack>& stacks, const void* address) {
  const auto found = stacks.find(address);
  return found == stacks.end() ? nullptr : found->second;
}

}  // namespace

History::Call::Call(History& history, RecordContext needed) : outer_(stack_of_call) {
  const caching::CreateContextFn gather = history.gather_;
  if (gather && history.when_.load() >= needed) stack_ = gather();
  stack_of_call = &stack_;
}

History::Call::~Call() { stack_of_call = outer_; }

std::vector<std::string>& History::compile_contexts() { return notes.compile_contexts; }
std::string& History::user_metadata() { return notes.user_metadata; }

void History::configure(bool recording, caching::CreateContextFn gather, size_t most_entries,
                        RecordContext when, bool clear,
                        [[maybe_unused]] const std::vector<std::string>& skipped) {
  std::set<TraceEntry::Action> actions;
  TESSALLOC_SINCE_2_11(
      for (const std::string& name
           : skipped) { actions.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name)); })
  const std::lock_guard lock(mutex_);
  if (!clock_) clock_ = std::make_unique<c10::ApproximateClockToUnixTimeConverter>();
  skipped_ = std::move(actions);
  most_entries_ = std::max<size_t>(1, most_entries);
  gather_ = recording ? gather : nullptr;
  when_ = recording ? when : RecordContext::NEVER;
  recording_ = recording;
  active_ = recording || !trackers_.empty();
  if (!recording || clear) {
    traces_.clear();
    annotations_.clear();
  }
  if (!recording) {  // or a later block at the same address would inherit its stack
    block_stacks_.clear();
    segment_stacks_.clear();
  }
}

void History::add_tracker(caching::AllocatorTraceTracker tracker) {
  const std::lock_guard lock(mutex_);
  trackers_.push_back(std::move(tracker));
  active_ = true;
}

void History::observe(const tessalloc_change& change) noexcept {
  try {
    const std::lock_guard lock(mutex_);
    Stack stack = stack_of_call ? *stack_of_call : nullptr;
    const TraceEntry::Action action = kActions.at(change.action);
    auto& stacks = change.action <= TESSALLOC_FREE_COMPLETED ? block_stacks_ : segment_stacks_;
    if (action == TraceEntry::ALLOC || action == TraceEntry::SEGMENT_ALLOC ||
        action == TraceEntry::SEGMENT_MAP) {
      const bool wanted = action == TraceEntry::ALLOC || when_.load() >= RecordContext::ALLOC;
      if (stack && wanted) stacks[change.address] = stack;
    } else {
      if (!stack) stack = find(stacks, change.address);
      if (action != TraceEntry::FREE_REQUESTED) stacks.erase(change.address);
    }
    append(action, change, std::move(stack), nullptr);
  } catch (const std::exception& error) {
    // The change has been made, and the core cannot take it back.
    std::cerr << std::string("tessalloc: warning: a trace tracker failed: ") + error.what() + '\n';
  }
}

void History::add(TraceEntry::Action action, const tessalloc_change& details,
                  const std::string* note) {
  if (!active()) return;
  const std::lock_guard lock(mutex_);
  append(action, details, stack_of_call ? *stack_of_call : nullptr, note);
}

void History::append(TraceEntry::Action action, const tessalloc_change& details, Stack stack,
                     const std::string* note) {
  const bool compiling = !ThreadNotes::gone && !notes.compile_contexts.empty();
  if (!note && !ThreadNotes::gone) note = &notes.user_metadata;
  TraceEntry entry(action, static_cast<c10::DeviceIndex>(details.device),
                   reinterpret_cast<size_t>(details.address), details.bytes,
                   static_cast<cudaStream_t>(details.stream), to_torch(details.pool),
                   c10::getApproximateTime(),
                   when_.load() >= RecordContext::ALLOC ? std::move(stack) : nullptr,
                   compiling ? notes.compile_contexts.back() : "N/A", note ? *note : "");
  if (recording_ && !skipped_.count(action))
    push_bounded(traces_[details.device], entry, most_entries_);
  for (const auto& tracker : trackers_) tracker(entry);
}

void History::add_annotation(const std::vector<std::pair<std::string, std::string>>& metadata) {
  if (!recording_) return;
  AnnotationEntry entry(c10::cuda::current_device(), c10::getApproximateTime());
  for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
  const std::lock_guard lock(mutex_);
  push_bounded(annotations_, std::move(entry), most_entries_);
}

Stack History::stack_of_block(const void* address) {
  const std::lock_guard lock(mutex_);
  return find(block_stacks_, address);
}

Stack History::stack_of_segment(const void* address) {
  const std::lock_guard lock(mutex_);
  return find(segment_stacks_, address);
}

void History::copy_traces(caching::SnapshotInfo& snapshot, int devices) {
  snapshot.device_traces.resize(static_cast<size_t>(devices));
  const std::lock_guard lock(mutex_);
  if (!clock_) return;
  const auto to_nanoseconds = clock_->makeConverter();
  const auto copy = [&](const auto& from, auto& to) {
    to.assign(from.begin(), from.end());
    for (auto& entry : to) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
  };
  for (const auto& [device, trace] : traces_) {
    copy(trace, snapshot.device_traces.at(static_cast<size_t>(device)));
  }
  copy(annotations_, snapshot.external_annotations);
}

}  // namespace tessalloc::torch_ext
