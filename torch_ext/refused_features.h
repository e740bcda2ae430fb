#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "versions.h"

namespace tessalloc::torch_ext {

namespace caching = c10::cuda::CUDACachingAllocator;

// The parts of the interface that Tessalloc does not have. Each is refused by name before it can
// change anything, since doing nothing instead would corrupt tensors or mislead.
class RefusedFeatures : public caching::CUDAAllocator {
 public:
  void beginAllocateToPool(c10::DeviceIndex, c10::MempoolId_t,
                           std::function<bool(cudaStream_t)>) override {
    refuse(kGraphs);
  }
  // Destructors call these two, and no pool can have begun.
  void endAllocateToPool(c10::DeviceIndex, c10::MempoolId_t) override {}
  void releasePool(c10::DeviceIndex, c10::MempoolId_t) override {}

  std::shared_ptr<caching::AllocatorState> getCheckpointState(c10::DeviceIndex,
                                                              c10::MempoolId_t) override {
    refuse(kGraphs);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      c10::DeviceIndex, std::shared_ptr<caching::AllocatorState>) override {
    refuse(kGraphs);
  }
  bool checkPoolLiveAllocations(c10::DeviceIndex, c10::MempoolId_t,
                                const std::unordered_set<void*>&) override {
    refuse(kGraphs);
  }

  void createOrIncrefPool(c10::DeviceIndex, c10::MempoolId_t, TESSALLOC_POOL_ALLOCATOR) override {
    refuse(kPools);
  }
  int getPoolUseCount(c10::DeviceIndex, c10::MempoolId_t) override { refuse(kPools); }
  void setUseOnOOM(c10::DeviceIndex, c10::MempoolId_t TESSALLOC_SINCE_2_11(, bool)) override {
    refuse(kPools);
  }
  void setNoSplit(c10::DeviceIndex, c10::MempoolId_t) override { refuse(kPools); }

  caching::SnapshotInfo snapshot(c10::MempoolId_t TESSALLOC_SINCE_2_11(, bool)) override {
    refuse(kHistory);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex) override {
    refuse(kHistory);
  }
  void recordHistory(bool enabled, caching::CreateContextFn, size_t, caching::RecordContext,
                     bool TESSALLOC_SINCE_2_11(, const std::vector<std::string>&)) override {
    if (enabled) refuse(kHistory);
  }
  bool isHistoryEnabled() override { return false; }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override { refuse(kHistory); }

  caching::ShareableHandle shareIpcHandle(void*) override { refuse(kSharing); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse(kSharing); }

  void enable(bool caching_on) override {
    if (!caching_on) refuse("turning the cache off");
  }
  bool isEnabled() const override { return true; }

 private:
  static constexpr const char* kGraphs = "CUDA graph capture";
  static constexpr const char* kPools = "torch.cuda.MemPool";
  static constexpr const char* kHistory = "memory snapshots and history";
  static constexpr const char* kSharing = "sharing CUDA tensors between processes";

  [[noreturn]] static void refuse(const char* feature) {
    C10_THROW_ERROR(NotImplementedError,
                    c10::str("Tessalloc does not support ", feature,
                             " yet. Turn that off, or run this job without Tessalloc."));
  }
};

}  // namespace tessalloc::torch_ext
