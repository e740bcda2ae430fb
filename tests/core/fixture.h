#pragma once

#include <cuda.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "simgpu/simgpu.h"
#include "support/units.h"
#include "system.h"
#include "tessalloc/inspect.h"
#include "tessalloc/sharing.h"
#include "tessalloc/training.h"

namespace tessalloc {

constexpr tessalloc_stream kDefaultStream = {nullptr, 0, 1};

// Makes a device's context current for a test's own driver calls, and none afterwards.
template <class Action>
void in_context(int device, Action&& action) {
  CUcontext context = nullptr;
  ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, device), CUDA_SUCCESS);
  cuCtxSetCurrent(context);
  action();
  cuCtxSetCurrent(nullptr);
}

inline tessalloc_stream new_stream(int device = 0, bool persistent = true) {
  CUstream handle = nullptr;
  in_context(device, [&] { cuStreamCreate(&handle, 0); });
  return {handle, device, persistent ? 1 : 0};
}

inline CUstream handle_of(tessalloc_stream stream) { return static_cast<CUstream>(stream.handle); }

inline void finish(tessalloc_stream stream) {
  simgpu_advance(stream.device, stream.handle, SIZE_MAX);
}

// Orders `waiter`'s later work behind what `other` has queued, or captured.
inline void wait_for(tessalloc_stream waiter, tessalloc_stream other) {
  in_context(other.device, [&] {
    CUevent event = nullptr;
    cuEventCreate(&event, 0);
    cuEventRecord(event, handle_of(other));
    cuStreamWaitEvent(handle_of(waiter), event, 0);
    cuEventDestroy(event);
  });
}

inline void finish_all(int device = 0) {
  in_context(device, [] { cuCtxSynchronize(); });
}

// As another library would, on a stream that the allocator never hears of.
template <class Action>
void during_foreign_capture(tessalloc_stream stream, Action&& action,
                            CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) {
  simgpu_spare_this_thread(1);
  in_context(stream.device, [&] { cuStreamBeginCapture(handle_of(stream), mode); });
  simgpu_spare_this_thread(0);
  action();
  simgpu_spare_this_thread(1);
  CUgraph graph = nullptr;
  in_context(stream.device,
             [&] { EXPECT_EQ(cuStreamEndCapture(handle_of(stream), &graph), CUDA_SUCCESS); });
  cuGraphDestroy(graph);
  simgpu_spare_this_thread(0);
}

// A block that holds a pattern.
struct Tensor {
  void* pointer = nullptr;
  size_t bytes = 0;
  tessalloc_stream stream = kDefaultStream;
  uint64_t seed = 0;

  Address address() const { return reinterpret_cast<Address>(pointer); }
  void fill() const { simgpu_fill(stream.device, stream.handle, pointer, bytes, seed); }
  void verify(tessalloc_stream on) const {
    simgpu_verify(on.device, on.handle, pointer, bytes, seed);
  }
};

// An allocator on the simulated GPU. Every test ends with no rule broken and nothing leaked.
class AllocatorTest : public testing::Test {
 public:
  // Pages are 2 MiB on a device this small.
  void start(size_t capacity = 256 * kMiB, const char* settings = nullptr, int devices = 1,
             bool virtual_memory = true) {
    stop();
    simgpu_reset(devices, capacity, virtual_memory ? 1 : 0);
    devices_ = devices;
    // The outcome of a test must not depend on how long it takes.
    std::string text = settings ? settings : "";
    if (text.find("release_after") == std::string::npos) text += ",release_after:off";
    ASSERT_EQ(tessalloc_create(text.c_str(), &allocator), TESSALLOC_OK) << tessalloc_last_error();
  }

  // The peak of a job's start is its claim, which is never released. It ends with the first step.
  void end_start() const { ASSERT_EQ(tessalloc_end_step(allocator, 0, nullptr), TESSALLOC_OK); }

  tessalloc_status try_allocate(size_t bytes, tessalloc_stream stream = kDefaultStream) const {
    void* pointer = nullptr;
    const tessalloc_status status = tessalloc_allocate(allocator, bytes, stream, &pointer);
    EXPECT_EQ(pointer != nullptr, status == TESSALLOC_OK);
    return status;
  }

  Tensor make(size_t bytes, tessalloc_stream stream = kDefaultStream) {
    Tensor tensor{nullptr, bytes, stream, ++seeds_};
    EXPECT_EQ(tessalloc_allocate(allocator, bytes, stream, &tensor.pointer), TESSALLOC_OK)
        << tessalloc_last_error();
    if (tensor.pointer) tensor.fill();
    return tensor;
  }

  Tensor make_in(tessalloc_pool pool, size_t bytes, tessalloc_stream stream) {
    Tensor tensor{nullptr, bytes, stream, ++seeds_};
    EXPECT_EQ(tessalloc_pool_allocate(allocator, pool, bytes, stream, nullptr, &tensor.pointer),
              TESSALLOC_OK)
        << tessalloc_last_error();
    if (tensor.pointer) tensor.fill();
    return tensor;
  }

  void drop(const Tensor& tensor) const {
    tensor.verify(tensor.stream);
    EXPECT_EQ(tessalloc_free(allocator, tensor.pointer), TESSALLOC_OK) << tessalloc_last_error();
  }

  void drop(const std::vector<Tensor>& tensors) const {
    for (const Tensor& tensor : tensors) drop(tensor);
  }

  // Allocates `count` blocks and frees every other one. Returns the survivors.
  std::vector<Tensor> fragment(size_t count, size_t bytes, tessalloc_stream on = kDefaultStream) {
    std::vector<Tensor> survivors;
    std::vector<Tensor> gaps;
    for (size_t i = 0; i < count; ++i) (i % 2 ? survivors : gaps).push_back(make(bytes, on));
    drop(gaps);
    return survivors;
  }

  tessalloc_stats stats(int device = 0) const {
    tessalloc_stats out;
    EXPECT_EQ(tessalloc_get_stats(allocator, device, &out, sizeof out), TESSALLOC_OK);
    return out;
  }

  // Checked against the device's own count.
  size_t reserved(int device = 0) const {
    const auto bytes = static_cast<size_t>(stats(device).reserved_bytes[TESSALLOC_ALL].current);
    EXPECT_EQ(bytes, simgpu_used(device));
    return bytes;
  }

  tessalloc_allocator* allocator = nullptr;

 protected:
  void TearDown() override { stop(); }

 private:
  void stop() {
    if (!allocator) return;
    simgpu_stop_failing();
    tessalloc_destroy(allocator);
    allocator = nullptr;
    EXPECT_STREQ(simgpu_take_violations(), "");
    for (int device = 0; device < devices_; ++device) EXPECT_EQ(simgpu_used(device), 0U);
    EXPECT_EQ(simgpu_host_used(), 0U);
    EXPECT_EQ(simgpu_reservations(), 0U);
    EXPECT_EQ(simgpu_events(), 0U);
  }

  int devices_ = 0;
  uint64_t seeds_ = 0;
};

}  // namespace tessalloc
