// PyTorch's pinned allocator on the C API. The stock one stays behind it, for its own earlier
// blocks, for a graph's pool or a HostMemPool, and for as long as its history is being recorded.
#include "pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <atomic>
#include <cstring>

#include "core.h"
#include "tessalloc/host.h"

namespace tessalloc::torch_ext {
namespace {

void add_pinned(at::Stat& stat, const tessalloc_gauge* gauges) {
  const tessalloc_gauge& ours = gauges[TESSALLOC_ALL];
  add_to(stat, at::Stat{ours.current, ours.peak, ours.added, ours.removed});
}

void add_pinned(at::DurationStat& stat, const tessalloc_call_times& ours) {
  stat.min =
      stat.min && ours.shortest ? std::min(stat.min, ours.shortest) : stat.min + ours.shortest;
  stat.max = std::max(stat.max, ours.longest);
  stat.total += ours.total;
  stat.count += ours.count;
}

void free_pinned(void* block) { check(tessalloc_pinned_free(core, block)); }

class PinnedAllocator final : public at::HostAllocator {
 public:
  at::DataPtr allocate(size_t bytes) override {
    if (!on || open_pools_ > 0 ||
        thread_routes() > 0 TESSALLOC_SINCE_2_14(|| stock_->is_history_enabled())) {
      return stock_->allocate(bytes);
    }
    has_served = true;
    // Like the stock allocator, it starts no context of its own if there is one.
    static const int device =
        c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
    void* block = nullptr;
    check(tessalloc_pinned_allocate(core, bytes, device, &block));
    return {block, block, &free_pinned, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    int found = 0;
    if (has_served) {
      const tessalloc_stream described = describe(c10::cuda::CUDAStream(stream));
      check(tessalloc_pinned_record_stream(core, pointer, described, &found));
    }
    return found || stock_->record_event(pointer, context, stream);
  }

  void empty_cache() override {
    stock_->empty_cache();
    check(tessalloc_pinned_empty_cache(core));
  }

  at::HostStats get_stats() override {
    tessalloc_pinned_stats ours;
    check(tessalloc_pinned_get_stats(core, &ours, sizeof ours));
    at::HostStats stats = stock_->get_stats();
    add_pinned(stats.active_requests, ours.active_blocks);
    add_pinned(stats.active_bytes, ours.active_bytes);
    add_pinned(stats.allocations, ours.segments);
    add_pinned(stats.allocated_bytes, ours.held_bytes);
    add_pinned(stats.host_alloc_time, ours.pinning);
    add_pinned(stats.host_free_time, ours.unpinning);
    stats.num_host_alloc += ours.segments[TESSALLOC_ALL].added;
    stats.num_host_free += ours.segments[TESSALLOC_ALL].removed;
    return stats;
  }

  void reset_accumulated_stats() override {
    stock_->reset_accumulated_stats();
    check(tessalloc_pinned_reset_totals(core));
  }

  void reset_peak_stats() override {
    stock_->reset_peak_stats();
    check(tessalloc_pinned_reset_peaks(core));
  }

#if TESSALLOC_HAS_PINNED_GRAPH_POOLS
  void begin_allocate_to_pool(c10::MempoolId_t pool,
                              std::function<bool(c10::Stream)> filter) override {
    stock_->begin_allocate_to_pool(pool, std::move(filter));
    ++open_pools_;
  }
  void end_allocate_to_pool(c10::MempoolId_t pool) override {
    stock_->end_allocate_to_pool(pool);
    --open_pools_;
  }
  void release_pool(c10::MempoolId_t pool) override { stock_->release_pool(pool); }
#endif

#if TESSALLOC_HAS_PINNED_HISTORY
  void record_history(bool enabled, caching::CreateContextFn recorder, size_t most_entries,
                      caching::RecordContext when, bool clear) override {
    stock_->record_history(enabled, recorder, most_entries, when, clear);
  }
  bool is_history_enabled() const override { return stock_->is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return stock_->get_segments(); }
  std::vector<caching::TraceEntry> get_traces() override { return stock_->get_traces(); }
  void record_external_register(void* pointer, size_t bytes) override {
    stock_->record_external_register(pointer, bytes);
  }
  void record_external_unregister(void* pointer) override {
    stock_->record_external_unregister(pointer);
  }
#endif

#if TESSALLOC_HAS_PINNED_MEM_POOLS
  void create_pool(c10::MempoolId_t pool) override { stock_->create_pool(pool); }
  bool retain_pool(c10::MempoolId_t pool) override { return stock_->retain_pool(pool); }
  bool is_host_mem_pool(c10::MempoolId_t pool) override { return stock_->is_host_mem_pool(pool); }
  int get_pool_use_count(c10::MempoolId_t pool) override {
    return stock_->get_pool_use_count(pool);
  }
  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    stock_->begin_allocate_current_thread_to_pool(pool);
    ++thread_routes();
  }
  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    stock_->end_allocate_current_thread_to_pool(pool);
    --thread_routes();
  }
#endif

  static inline std::atomic<bool> on{false}, has_served{false};

 private:
  static int& thread_routes() {
    thread_local int open = 0;
    return open;
  }

  at::HostAllocator* stock_ = at::getHostAllocator(at::kCUDA);
  std::atomic<int> open_pools_{0};
};

}  // namespace

void serve_pinned_memory(bool on) {
  PinnedAllocator::on = on;
  if (!on) return;
  static auto* const allocator = new PinnedAllocator;
  at::setHostAllocator(at::kCUDA, allocator, std::numeric_limits<uint8_t>::max());
}

bool has_served_pinned_memory() { return PinnedAllocator::has_served; }

}  // namespace tessalloc::torch_ext
