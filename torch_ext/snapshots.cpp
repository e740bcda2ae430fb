// TorchAllocator's snapshots, and its side of the history.
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/env.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "torch_allocator.h"

namespace tessalloc::torch_ext {
namespace {

// With this, ProcessGroupNCCL registers every segment there is, and then follows only plain ones.
bool nccl_registers_everything() {
  for (const char* name : {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
                           "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
    const auto value = c10::utils::get_env(name);
    if (value) return value->find_first_of("1yYtT") == 0;  // it refuses all but yes, true and 1
  }
  return false;
}

// ProcessGroupNCCL attaches its trackers before it takes its snapshot, and the one of torch 2.16
// does so afterwards. Whichever comes first has to fix the segments.
void stop_remapping_if_nccl_needs_it() {
  static std::once_flag once;
  if (nccl_registers_everything())
    std::call_once(once, [] { check(tessalloc_stop_remapping(core)); });
}

#if TESSALLOC_HAS_RESTORED_SEGMENTS
// What another process must reserve to restore these addresses: all runs of one mapped segment.
void describe_reservations(std::vector<caching::SegmentInfo>& runs) {
  constexpr size_t kUnit = size_t{2} << 20;
  constexpr size_t kLeast = size_t{64} << 20;  // the driver ignores a smaller one's address
  std::map<int32_t, std::pair<size_t, size_t>> spans;
  for (const caching::SegmentInfo& run : runs) {  // which are in order of address
    if (!run.is_expandable || !run.address) continue;
    spans.try_emplace(run.registration_counter, run.address, 0).first->second.second =
        run.address + run.total_size;
  }
  for (caching::SegmentInfo& run : runs) {
    if (!run.is_expandable || !run.address) continue;
    const auto [begin, end] = spans.at(run.registration_counter);
    run.expandable_segment_base = begin;
    run.expandable_reservation_size = std::max(end - begin, kLeast);
    run.expandable_segment_size = kUnit;
  }
}
#endif

caching::AllocatorConfigInfo configuration(bool expandable) {
  using Config = caching::CUDAAllocatorConfig;
  using Common = c10::CachingAllocator::AcceleratorAllocatorConfig;
  caching::AllocatorConfigInfo info{};
  info.max_split_size = SIZE_MAX;
  info.expandable_segments = expandable;
  info.roundup_power2_divisions = Common::roundup_power2_divisions();
  std::fill(info.roundup_power2_divisions.begin(), info.roundup_power2_divisions.end(), 0);
  // Pinned memory is still PyTorch's.
  info.pinned_num_register_threads = Config::pinned_num_register_threads();
  info.pinned_use_host_register = Config::pinned_use_cuda_host_register();
  TESSALLOC_SINCE_2_13(info.max_round_threshold = Common::pinned_max_round_threshold();
                       info.max_cached_size = Common::pinned_max_cached_size();)
  return info;
}

}  // namespace

std::vector<caching::SegmentInfo> TorchAllocator::segments_of(Device device, Pool pool) {
  struct Builder {
    History& history;
    std::vector<caching::SegmentInfo> segments;
  } builder{history_, {}};

  const auto add_segment = [](void* context, const tessalloc_segment_info* ours) {
    auto& [history, segments] = *static_cast<Builder*>(context);
    caching::SegmentInfo& segment = segments.emplace_back();
    segment.device = static_cast<Device>(ours->device);
    segment.address = reinterpret_cast<size_t>(ours->address);
    segment.total_size = ours->bytes;
    segment.stream = static_cast<cudaStream_t>(ours->stream);
    segment.is_large = !ours->small;
    segment.is_expandable = ours->mapped;
    segment.owner_private_pool_id = to_torch(ours->pool);
    segment.context_when_allocated = history.stack_of_segment(ours->address);
    TESSALLOC_SINCE_2_11(segment.registration_counter = static_cast<int32_t>(ours->serial);)
  };
  const auto add_block = [](void* context, const tessalloc_block_info* ours) {
    auto& [history, segments] = *static_cast<Builder*>(context);
    caching::SegmentInfo& segment = segments.back();
    caching::BlockInfo& block = segment.blocks.emplace_back();
    block.size = ours->bytes;
    block.requested_size = ours->requested_bytes;
    block.allocated = ours->state == TESSALLOC_BLOCK_LIVE;
    block.active = ours->state != TESSALLOC_BLOCK_FREE;
    if (!block.active) return;
    block.context_when_allocated = history.stack_of_block(ours->address);
    segment.requested_size += block.requested_size;
    segment.active_size += block.size;
    if (block.allocated) segment.allocated_size += block.size;
  };
  const tessalloc_snapshot_visitor visitor{add_segment, add_block, &builder};
  const auto parts = pool == Pool{0, 0} ? std::vector{to_core(pool)} : parts_of(device, pool);
  for (const tessalloc_pool part : parts) check(tessalloc_snapshot(core, device, part, &visitor));
  TESSALLOC_SINCE_2_16(describe_reservations(builder.segments);)
  return std::move(builder.segments);
}

caching::SnapshotInfo TorchAllocator::snapshot(Pool pool TESSALLOC_SINCE_2_11(, bool with_traces)) {
  TESSALLOC_BEFORE_2_11(const bool with_traces = true;)
  stop_remapping_if_nccl_needs_it();
  caching::SnapshotInfo info;
  if (with_traces) history_.copy_traces(info, device_count_);
  for (int device = 0; device < device_count_; ++device) {
    size_t active = 0;
    for (caching::SegmentInfo& segment : segments_of(static_cast<Device>(device), pool)) {
      active += segment.active_size;
      info.segments.push_back(std::move(segment));
    }
    if (active > 0) {
      history_.add(caching::TraceEntry::SNAPSHOT,
                   {{}, device, nullptr, active, nullptr, to_core(pool)});
    }
  }
  TESSALLOC_SINCE_2_16(
      for (caching::SegmentInfo& segment
           : restored_.segments(pool)) { info.segments.push_back(std::move(segment)); })
  info.config_metadata = configuration(expandable_segments());
  info.config_metadata.last_allocator_settings = settings_text();
  return info;
}

#if TESSALLOC_HAS_RESTORED_SEGMENTS
void TorchAllocator::restoreExpandableSegment(
    Device device, cudaStream_t stream, Pool pool, bool is_small, size_t address,
    size_t reserve_size, size_t segment_size, caching::Expandable_Segments_Handle_Type handle_type,
    const std::vector<std::pair<size_t, size_t>>& ranges) {
  if (!address) return;  // a snapshot's idle pages, which had none
  TORCH_CHECK((pool == Pool{0, 0}) || getPoolUseCount(device, pool) > 0,
              "Could not find pool of id (", pool.first, ", ", pool.second, ")");
  caching::CUDAAllocator& stock = started_stock();
  restored_.begin(existing(device), pool);
  stock.restoreExpandableSegment(device, stream, pool, is_small, address, reserve_size,
                                 segment_size, handle_type, ranges);
}
#endif

std::vector<caching::StreamSegmentSize> TorchAllocator::getExpandableSegmentSizes(Device device) {
  std::vector<caching::StreamSegmentSize> sizes;
  for (const caching::SegmentInfo& segment : segments_of(existing(device), {0, 0})) {
    if (!segment.is_expandable) continue;
    sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), !segment.is_large,
                       segment.total_size);
  }
  return sizes;
}

void TorchAllocator::recordHistory(
    bool enabled, caching::CreateContextFn gather, size_t most_entries, caching::RecordContext when,
    bool clear TESSALLOC_SINCE_2_11(, const std::vector<std::string>& skipped)) {
  TESSALLOC_BEFORE_2_11(const std::vector<std::string> skipped;)
  history_.configure(enabled, gather, most_entries, when, clear, skipped);
  update_hooks();
}

void TorchAllocator::attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) {
  stop_remapping_if_nccl_needs_it();
  history_.add_tracker(std::move(tracker));
  update_hooks();
}

void TorchAllocator::recordAnnotation(
    const std::vector<std::pair<std::string, std::string>>& metadata) {
  history_.add_annotation(metadata);
}

void TorchAllocator::pushCompileContext(std::string& context) {
  if (history_.recording()) History::compile_contexts().push_back(context);
}

void TorchAllocator::popCompileContext() {
  if (!History::compile_contexts().empty()) History::compile_contexts().pop_back();
}

TESSALLOC_SINCE_2_12(Stack TorchAllocator::getContextForPointer(const void* pointer) {
  return history_.stack_of_block(pointer);
})

TESSALLOC_SINCE_2_14(void TorchAllocator::annotateMemory(const void* pointer,
                                                         const std::string& note) {
  void* address = const_cast<void*>(pointer);
  tessalloc_location at;
  TORCH_CHECK(tessalloc_locate(core, address, &at, sizeof at) == TESSALLOC_OK,
              "annotateMemory: no live allocation found at pointer ", pointer);
  const History::Call call(history_, caching::RecordContext::ALLOC);
  history_.add(caching::TraceEntry::ANNOTATE,
               {{}, at.device, address, at.requested_bytes, at.stream, at.pool}, &note);
})

}  // namespace tessalloc::torch_ext
