#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "core.h"
#include "history.h"
#include "plain_memory.h"
#include "pool_routes.h"
#include "restored.h"
#include "uncached.h"

namespace tessalloc::torch_ext {

// Translates between PyTorch and the C API, and holds no policy. There is one, and it is never
// destroyed, because tensors are still freed while the process exits.
class TorchAllocator final : public caching::CUDAAllocator {
 public:
  using Device = c10::DeviceIndex;
  using Pool = c10::MempoolId_t;

  static TorchAllocator& instance();

  // Takes over a core that has served nothing yet, in place of another such.
  void set_core(tessalloc_allocator* fresh, bool maps);

  // torch_settings.cpp: PYTORCH_ALLOC_CONF, and what a program sets at run time.
  void watch_settings();
  bool expandable_segments();
  // The text that was last set, completed so that setting it again brings back today's state.
  std::string settings_text();
  std::string name() override;

  // torch_allocator.cpp: blocks, limits and figures.
  void init(int device_count) override;
  bool initialized() override { return device_count_ > 0; }
  void enable(bool caching_on) override { enabled_ = caching_on; }
  bool isEnabled() const override { return enabled_; }

  c10::DataPtr allocate(size_t bytes) override;
  TESSALLOC_SINCE_2_13(c10::DataPtr allocateWithAddress(size_t bytes, void* address)
                           override { return allocate_at(bytes, address); })
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override;
  void raw_delete(void* pointer) override { release(pointer); }
  void* getBaseAllocation(void* pointer, size_t* size) override;
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override;

  void emptyCache(Pool pool) override;
  double getMemoryFraction(Device device) override;
  void setMemoryFraction(double fraction, Device device) override;
  void cacheInfo(Device device, size_t* largest_block) override;
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override;
  TESSALLOC_SINCE_2_12(void attachOomRejectionObserver(caching::OomRejectionObserver observer)
                           override;)

  caching::DeviceStats getDeviceStats(Device device) override;
  void resetAccumulatedStats(Device device) override;
  void resetPeakStats(Device device) override;

  // pools.cpp: graphs and MemPool.
  void beginAllocateToPool(Device device, Pool pool,
                           std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(Device device, Pool pool) override;
  void createOrIncrefPool(Device device, Pool pool, PoolAllocator allocator) override;
  void releasePool(Device device, Pool pool) override;
  int getPoolUseCount(Device device, Pool pool) override;
  void setUseOnOOM(Device device, Pool pool TESSALLOC_SINCE_2_11(, bool on)) override;
  void setNoSplit(Device device, Pool pool) override;
  bool checkPoolLiveAllocations(Device device, Pool pool,
                                const std::unordered_set<void*>& expected) override;
  std::shared_ptr<caching::AllocatorState> getCheckpointState(Device device, Pool pool) override;
  caching::CheckpointDelta setCheckpointPoolState(
      Device device, std::shared_ptr<caching::AllocatorState> state) override;
#if TESSALLOC_HAS_CAPTURE_CONTEXT
  void markCaptureBegin(Device /*device*/) override { ++captures_; }
  void markCaptureEnd(Device /*device*/) override { --captures_; }
  bool isCaptureContext(Device device) override;
#endif

  // snapshots.cpp: what is held, and its history.
  caching::SnapshotInfo snapshot(Pool pool TESSALLOC_SINCE_2_11(, bool with_traces)) override;
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Device device) override;
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t most_entries,
                     caching::RecordContext when,
                     bool clear
                         TESSALLOC_SINCE_2_11(, const std::vector<std::string>& skipped)) override;
  bool isHistoryEnabled() override { return history_.recording(); }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override;
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override;
  void pushCompileContext(std::string& context) override;
  void popCompileContext() override;
  void setUserMetadata(const std::string& text) override { History::user_metadata() = text; }
  std::string getUserMetadata() override { return History::user_metadata(); }
  TESSALLOC_SINCE_2_12(Stack getContextForPointer(const void* pointer) override;)
  TESSALLOC_SINCE_2_14(bool supportsUserMetadata() override { return true; })
  TESSALLOC_SINCE_2_14(void annotateMemory(const void* pointer, const std::string& note) override;)
#if TESSALLOC_HAS_RESTORED_SEGMENTS
  void restoreExpandableSegment(Device device, cudaStream_t stream, Pool pool, bool is_small,
                                size_t address, size_t reserve_size, size_t segment_size,
                                caching::Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>>& ranges) override;
#endif

  // sharing.cpp: lazy clones, other devices and other processes.
  void copy_data(void* to, const void* from, size_t bytes) const override;
  TESSALLOC_SINCE_2_16(std::optional<c10::AllocationStreamInfo> allocation_stream_info(
                           const void* pointer) const override;)
  void enablePeerAccess(Device accessor, Device owner) override;
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peer_access) override;
  caching::ShareableHandle shareIpcHandle(void* pointer) override;
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override;

 private:
  TorchAllocator() = default;

  static void release(void* pointer);
  static c10::DataPtr own(void* pointer, Device device);
  c10::DataPtr allocate_at(size_t bytes, void* address);
  void* allocate_on(size_t bytes, tessalloc_stream stream);
  tessalloc_pool pool_for(tessalloc_stream stream);
  void* allocate_watched(size_t bytes, tessalloc_stream stream, tessalloc_pool pool, void* address);
  void release_watched(void* pointer);
  void release_foreign(tessalloc_status status, void* pointer);
  [[noreturn]] void fail_allocation(tessalloc_status status, size_t bytes, tessalloc_stream stream,
                                    tessalloc_pool pool);
  static void prepare_for_forks();
  void update_hooks();
  void on_miss() noexcept;
  void read_settings();
  void apply_settings();
  caching::CUDAAllocator& started_stock();
  void apply_limit(Device device);
  std::vector<caching::SegmentInfo> segments_of(Device device, Pool pool);
  Device existing(Device device) const;

  caching::CUDAAllocator* const replaced_ = caching::get();
  std::atomic<int> device_count_{0};
  std::atomic<bool> enabled_{true};
  bool never_cache_ = false;
  bool maps_graphs_ = false;  // if the environment asks for expandable segments
  History history_;
  PoolRoutes<cudaStream_t> routes_;
  Uncached uncached_;
  PlainMemory plain_;
  TESSALLOC_SINCE_2_16(Restored restored_{*replaced_}; std::atomic<int> captures_{0};)

  std::mutex mutex_;
  bool observing_ = false;
  bool maps_ = true;                   // false under segments:plain
  std::optional<bool> last_switched_;  // expandable_segments, as last set at run time
  std::map<Device, double> fractions_;
  std::vector<caching::OutOfMemoryObserver> oom_observers_;
  TESSALLOC_SINCE_2_12(std::vector<caching::OomRejectionObserver> rejection_observers_;)
  TESSALLOC_SINCE_2_12(std::map<Device, int64_t> rejections_;)
  double rejection_fraction_ = 1;  // PyTorch's setting, while it asks for rejections
  std::vector<std::pair<Device, Device>> peers_;
};

}  // namespace tessalloc::torch_ext
