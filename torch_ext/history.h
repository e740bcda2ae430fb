#pragma once

#include <c10/util/ApproximateClock.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core.h"

namespace tessalloc::torch_ext {

using Stack = std::shared_ptr<c10::GatheredContext>;

// The stacks and the trace that `_record_memory_history` asks for, and the trace trackers.
class History {
 public:
  // Gathers the stack of a call, for the changes that the core reports during it. That may take the
  // GIL, so it happens before any lock.
  class Call {
   public:
    Call(History& history, caching::RecordContext needed);
    ~Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

   private:
    Stack stack_;
    const Stack* outer_;
  };

  // Whether anyone wants to hear of changes.
  bool active() const { return active_.load(std::memory_order_relaxed); }
  bool recording() const { return recording_; }

  void configure(bool recording, caching::CreateContextFn gather, size_t most_entries,
                 caching::RecordContext when, bool clear, const std::vector<std::string>& skipped);
  void add_tracker(caching::AllocatorTraceTracker tracker);

  void observe(const tessalloc_change& change) noexcept;
  // An entry that is no change of the core's.
  void add(caching::TraceEntry::Action action, const tessalloc_change& details,
           const std::string* note = nullptr);
  void add_annotation(const std::vector<std::pair<std::string, std::string>>& metadata);

  // The calling thread's.
  static std::vector<std::string>& compile_contexts();
  static std::string& user_metadata();

  Stack stack_of_block(const void* address);
  Stack stack_of_segment(const void* address);
  void copy_traces(caching::SnapshotInfo& snapshot, int devices);

 private:
  void append(caching::TraceEntry::Action action, const tessalloc_change& details, Stack stack,
              const std::string* note);

  std::atomic<bool> active_{false};
  std::atomic<bool> recording_{false};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  std::atomic<caching::RecordContext> when_{caching::RecordContext::NEVER};

  std::mutex mutex_;  // taken inside the core's lock
  size_t most_entries_ = 1;
  std::set<caching::TraceEntry::Action> skipped_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
  std::map<int, std::deque<caching::TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
  std::unordered_map<const void*, Stack> block_stacks_, segment_stacks_;
  std::unique_ptr<c10::ApproximateClockToUnixTimeConverter> clock_;
};

}  // namespace tessalloc::torch_ext
