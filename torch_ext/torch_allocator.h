#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "refused_features.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc::torch_ext {

// Translates between PyTorch and the C API, and holds no policy. There is one, and it is never
// destroyed, because tensors are still freed while the process exits.
class TorchAllocator final : public RefusedFeatures {
 public:
  static TorchAllocator& instance();

  // Takes over a core that has served nothing yet, in place of another such.
  static void set_core(tessalloc_allocator* core);
  static tessalloc_allocator* core() { return core_; }

  std::string name() override { return "tessalloc"; }
  void init(int device_count) override { device_count_ = device_count; }
  bool initialized() override { return device_count_ > 0; }

  c10::DataPtr allocate(size_t bytes) override;
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override;
  void raw_delete(void* pointer) override { release(pointer); }
  void* getBaseAllocation(void* pointer, size_t* size) override;
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override;

  void emptyCache(c10::MempoolId_t pool) override;
  double getMemoryFraction(c10::DeviceIndex device) override;
  void setMemoryFraction(double fraction, c10::DeviceIndex device) override;
  void cacheInfo(c10::DeviceIndex device, size_t* largest_block) override;
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override;

  caching::DeviceStats getDeviceStats(c10::DeviceIndex device) override;
  void resetAccumulatedStats(c10::DeviceIndex device) override;
  void resetPeakStats(c10::DeviceIndex device) override;

  void copy_data(void* to, const void* from, size_t bytes) const override;
  void enablePeerAccess(c10::DeviceIndex accessor, c10::DeviceIndex owner) override;
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peer_access) override;

 private:
  TorchAllocator() = default;

  static void release(void* pointer);
  void* allocate_on(size_t bytes, tessalloc_stream stream);
  [[noreturn]] void fail_allocation(tessalloc_status status, size_t bytes, c10::DeviceIndex device);
  c10::DeviceIndex existing(c10::DeviceIndex device) const;

  static inline tessalloc_allocator* core_ = nullptr;
  std::atomic<int> device_count_{0};
  std::mutex mutex_;
  std::map<c10::DeviceIndex, double> fractions_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace tessalloc::torch_ext
