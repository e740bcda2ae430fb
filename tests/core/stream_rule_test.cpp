// The rule for streams of docs/architecture.md: readers that never call record_stream, streams that
// wait for another rank, captures of other libraries, green contexts and old drivers.
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "fixture.h"
#include "tessalloc/host.h"
#include "tessalloc/training.h"

namespace tessalloc {
namespace {

constexpr int kOldDriver = 12040;

// Makes a green context current for as long as it lives.
class Green {
 public:
  Green() {
    CUgreenCtx green = nullptr;
    cuGreenCtxCreate(&green, nullptr, 0, 0);
    cuCtxFromGreenCtx(&context_, green);
    cuCtxPushCurrent(context_);
  }
  ~Green() { cuCtxPopCurrent(&context_); }
  Green(const Green&) = delete;
  Green& operator=(const Green&) = delete;

 private:
  CUcontext context_ = nullptr;
};

class StreamRule : public AllocatorTest {
 protected:
  void start_busy(size_t capacity, const char* settings = nullptr) {
    start(capacity, settings);
    simgpu_hold_work(1);
  }

  // The allocating stream has passed the free, and only `reader` has not.
  Tensor free_under(tessalloc_stream reader, size_t bytes) {
    const Tensor tensor = make(bytes, new_stream());
    finish(tensor.stream);
    tensor.verify(reader);
    EXPECT_EQ(tessalloc_free(allocator, tensor.pointer), TESSALLOC_OK);
    return tensor;
  }

  void epoch(size_t bytes) {
    drop(make(bytes));
    ASSERT_EQ(tessalloc_end_step(allocator, 0, nullptr), TESSALLOC_OK);
    ASSERT_EQ(tessalloc_end_epoch(allocator), TESSALLOC_OK);
  }

  // Runs `job` beside a posted receive, with mapping calls that block too, and expects no wait.
  template <class Job>
  void beside_a_receive(Job&& job) {
    const tessalloc_stream receiving = new_stream();
    CUdeviceptr inbox = 0;
    in_context(0, [&] { cuMemAlloc(&inbox, 2 * kMiB); });
    simgpu_set_stuck(0, receiving.handle, 1);
    simgpu_fill(0, receiving.handle, reinterpret_cast<void*>(inbox), 4, 0);
    auto running = std::async(std::launch::async, job);
    while (running.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready &&
           simgpu_blocked_threads() == 0) {
    }
    EXPECT_EQ(simgpu_blocked_threads(), 0U);
    simgpu_set_stuck(0, receiving.handle, 0);
    running.get();
    finish_all();
    in_context(0, [&] { cuMemFree(inbox); });
  }

  size_t pinned() const {
    tessalloc_pinned_stats out;
    tessalloc_pinned_get_stats(allocator, &out, sizeof out);
    return static_cast<size_t>(out.held_bytes[TESSALLOC_ALL].current);
  }
  void pin_briefly(size_t bytes) const {
    void* block = nullptr;
    ASSERT_EQ(tessalloc_pinned_allocate(allocator, bytes, 0, &block), TESSALLOC_OK);
    tessalloc_pinned_free(allocator, block);
  }
};

TEST_F(StreamRule, AReaderThatNeverAllocatedHoldsABlockBack) {
  for (const char* settings : {"", "segments:plain"}) {
    for (const size_t bytes : {600 * kKiB, 32 * kMiB}) {
      start_busy(256 * kMiB, settings);
      const tessalloc_stream reader = new_stream();
      const Tensor read = free_under(reader, bytes);
      const Tensor other = make(bytes);
      EXPECT_NE(other.pointer, read.pointer);
      finish_all();
      const size_t before = reserved();
      make(bytes, new_stream());
      EXPECT_EQ(reserved(), before);
    }
  }
}

TEST_F(StreamRule, AFullDeviceAndAFlushWaitForThatReader) {
  for (const int version : {CUDA_VERSION, kOldDriver}) {
    start_busy(64 * kMiB);
    simgpu_set_driver_version(version);
    free_under(new_stream(), 64 * kMiB);
    drop(make(64 * kMiB));
    finish_all();
    free_under(new_stream(), 64 * kMiB);
    ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
    EXPECT_EQ(reserved(), 0U);
  }
}

TEST_F(StreamRule, AGreenContextsReaderCounts) {
  start_busy(256 * kMiB);
  const Tensor recorded = make(8 * kMiB, new_stream());
  finish_all();
  const tessalloc_stream owner = new_stream();
  const tessalloc_stream other = new_stream();
  const Tensor unrecorded = make(32 * kMiB, owner);
  finish(owner);
  const Green green;
  unrecorded.verify(kDefaultStream);
  recorded.verify(kDefaultStream);
  tessalloc_record_stream(allocator, recorded.pointer, kDefaultStream);
  tessalloc_free(allocator, recorded.pointer);
  tessalloc_free(allocator, unrecorded.pointer);
  EXPECT_NE(make(32 * kMiB, other).pointer, unrecorded.pointer);
  EXPECT_NE(make(8 * kMiB, recorded.stream).pointer, recorded.pointer);
}

TEST_F(StreamRule, AnEpochsReleaseIsPostponedAndThenMade) {
  for (const char* settings : {"", "segments:plain"}) {
    start_busy(4 * kGiB, settings);
    epoch(8 * kMiB);  // what comes later is no claim
    epoch(2 * kGiB);
    pin_briefly(64 * kMiB);
    finish_all();
    const size_t before = reserved();
    simgpu_block_mappings(1);
    beside_a_receive([&] {
      for (int i = 0; i < 4; ++i) epoch(8 * kMiB);
    });
    EXPECT_GE(reserved(), before);
    EXPECT_EQ(pinned(), 64 * kMiB);
    ASSERT_EQ(tessalloc_end_step(allocator, 0, nullptr), TESSALLOC_OK);
    EXPECT_LE(reserved(), 12 * kMiB);
    EXPECT_EQ(pinned(), 0U);
  }
}

TEST_F(StreamRule, ADeviceThatIsAlwaysAStepBehindStillReleases) {
  start_busy(4 * kGiB);
  epoch(8 * kMiB);  // what comes later is no claim
  epoch(2 * kGiB);
  for (int i = 0; i < 6; ++i) {
    simgpu_end_step();
    epoch(8 * kMiB);
  }
  EXPECT_LE(reserved(), 12 * kMiB);
  EXPECT_EQ(simgpu_calls("cuEventSynchronize") + simgpu_calls("cuCtxSynchronize"), 0U);
}

TEST_F(StreamRule, TheHeadroomIsUsedAndRestoredWithoutAWait) {
  start_busy(128 * kMiB, "headroom:32MiB");
  const tessalloc_stream side = new_stream();
  beside_a_receive([&] {
    drop(make(90 * kMiB));
    drop(make(30 * kMiB, side));
    for (int i = 0; i < 100; ++i) drop(make(kMiB + 1));
  });
  EXPECT_EQ(reserved(), 120 * kMiB);
  for (int i = 0; i < 1000; ++i) {
    drop(make(kMiB + 1));
    simgpu_end_step();
  }
  EXPECT_LE(reserved(), 96 * kMiB);
}

TEST_F(StreamRule, ManyAliasesAndSpillCauseNoWait) {
  start_busy(256 * kMiB, "spill:64MiB");
  beside_a_receive([&] {
    for (size_t round = 0; round < 200; ++round) {
      const auto survivors = fragment(8, (3 + round % 5) * kMiB);
      drop(make((11 + round % 17) * kMiB));
      drop(survivors);
    }
    drop(make(280 * kMiB));
    tessalloc_end_step(allocator, 0, nullptr);
  });
  tessalloc_end_step(allocator, 0, nullptr);
  EXPECT_EQ(simgpu_host_used(), 0U);
}

TEST_F(StreamRule, PinnedMemoryGrowsWithoutAWaitAndWithinBounds) {
  start_busy(64 * kMiB);
  beside_a_receive([&] {
    for (size_t mib = 1; mib <= 64; ++mib) pin_briefly(mib * kMiB);
  });
  EXPECT_LE(pinned(), 128 * kMiB);
}

TEST_F(StreamRule, AnotherLibrarysCaptureSurvivesEverything) {
  start(256 * kMiB);
  const tessalloc_stream side = new_stream();
  epoch(128 * kMiB);
  pin_briefly(8 * kMiB);
  during_foreign_capture(new_stream(), [&] {
    for (int i = 0; i < 3; ++i) epoch(8 * kMiB);
    drop(make(64 * kMiB, side));
    EXPECT_EQ(try_allocate(250 * kMiB, side), TESSALLOC_OUT_OF_MEMORY);
    EXPECT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
    EXPECT_EQ(tessalloc_pinned_empty_cache(allocator), TESSALLOC_OK);
  });
  drop(make(250 * kMiB, side));
  EXPECT_EQ(simgpu_calls("cuCtxSynchronize"), 0U);
}

TEST_F(StreamRule, ACaptureThatBeginsInAnotherThreadIsNeverInvalidated) {
  start(256 * kMiB);
  const std::array streams = {kDefaultStream, new_stream()};
  const tessalloc_stream foreign = new_stream();
  drop(make(64 * kMiB));
  std::atomic<bool> done{false};
  std::thread library([&] {
    for (; !done; std::this_thread::yield()) during_foreign_capture(foreign, [] {});
  });
  while (simgpu_calls("cuCtxRecordEvent") < 200 || simgpu_calls("cuStreamBeginCapture") < 200) {
    for (const tessalloc_stream& stream : streams) drop(make(2 * kMiB, stream));
    EXPECT_EQ(try_allocate(kGiB), TESSALLOC_OUT_OF_MEMORY);  // which asks for a fence
  }
  done = true;
  library.join();
}

TEST_F(StreamRule, AnOldDriverSharesAndReleasesOnlyAtARefusalOrAFlush) {
  start(256 * kMiB);
  simgpu_set_driver_version(kOldDriver);
  epoch(128 * kMiB);
  for (int i = 0; i < 3; ++i) epoch(8 * kMiB);
  make(64 * kMiB, new_stream());
  EXPECT_EQ(reserved(), 192 * kMiB);
  EXPECT_EQ(simgpu_calls("cuCtxSynchronize"), 0U);
  make(190 * kMiB, new_stream());
  EXPECT_EQ(simgpu_calls("cuCtxSynchronize"), 1U);
}

}  // namespace
}  // namespace tessalloc
