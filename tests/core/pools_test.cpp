#include <functional>
#include <future>
#include <map>

#include "fixture.h"
#include "mirror.h"

namespace tessalloc {
namespace {

using testing::HasSubstr;

constexpr tessalloc_pool kPool = {1, 0};
constexpr tessalloc_pool kOtherPool = {2, 0};

class Pools : public AllocatorTest {
 protected:
  void start_busy(size_t capacity, const char* settings = "headroom:0") {
    start(capacity, settings);
    simgpu_hold_work(1);
    capturing = new_stream();
  }

  CUgraph capture_unannounced(const std::function<void()>& work) const {
    in_context(0,
               [&] { cuStreamBeginCapture(handle_of(capturing), CU_STREAM_CAPTURE_MODE_GLOBAL); });
    work();
    CUgraph graph = nullptr;
    in_context(0,
               [&] { EXPECT_EQ(cuStreamEndCapture(handle_of(capturing), &graph), CUDA_SUCCESS); });
    return graph;
  }

  CUgraph capture(tessalloc_pool pool, const std::function<void()>& work) const {
    EXPECT_EQ(tessalloc_pool_retain(allocator, 0, pool, nullptr), TESSALLOC_OK);
    EXPECT_EQ(tessalloc_pool_open(allocator, pool, capturing), TESSALLOC_OK);
    CUgraph graph = capture_unannounced(work);
    EXPECT_EQ(tessalloc_pool_close(allocator, 0, pool), TESSALLOC_OK);
    return graph;
  }

  // On a stream that the allocator has never seen.
  static tessalloc_stream replay(CUgraph graph) {
    const tessalloc_stream stream = new_stream();
    in_context(0, [&] { cuGraphLaunch(reinterpret_cast<CUgraphExec>(graph), handle_of(stream)); });
    return stream;
  }

  // Takes all that can be had, in sizes that make pages move, and flushes.
  void churn() {
    for (const size_t size : {3 * kMiB, 20 * kMiB, kMiB / 2}) {
      std::vector<Tensor> all;
      for (Tensor next{nullptr, size};
           !tessalloc_allocate(allocator, size, kDefaultStream, &next.pointer);) {
        all.emplace_back(next).fill();
      }
      drop(all);
    }
    ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
  }

  void release(tessalloc_pool pool) const {
    ASSERT_EQ(tessalloc_pool_release(allocator, 0, pool), TESSALLOC_OK);
  }

  tessalloc_stream capturing = {};
};

// A pool of each kind, on a device that the first weights nearly fill.
class RegrownPool : public Pools {
 protected:
  enum Kind { kOwnAllocator, kPlain, kNoSplit, kMapped };

  void begin(Kind kind) {
    start_busy(256 * kMiB);
    const auto allocate = [](void* held, size_t bytes) {
      CUdeviceptr pointer = 0;
      in_context(0, [&] { cuMemAlloc(&pointer, bytes); });
      if (pointer) (*static_cast<Segments*>(held))[pointer] = bytes;
      return reinterpret_cast<void*>(pointer);
    };
    const auto free = [](void* held, void* pointer) {
      EXPECT_EQ(static_cast<Segments*>(held)->erase(reinterpret_cast<Address>(pointer)), 1U);
      in_context(0, [&] { cuMemFree(reinterpret_cast<CUdeviceptr>(pointer)); });
    };
    const tessalloc_source source{allocate, free, nullptr, &from_source};
    ASSERT_EQ(tessalloc_pool_retain(allocator, 0, kPool, kind == kOwnAllocator ? &source : nullptr),
              TESSALLOC_OK);
    tessalloc_pool_set_option(allocator, 0, kPool, TESSALLOC_POOL_PLAIN, kind == kPlain);
    tessalloc_pool_set_option(allocator, 0, kPool, TESSALLOC_POOL_NO_SPLIT, kind == kNoSplit);
    ASSERT_EQ(tessalloc_pool_open(allocator, kPool, kDefaultStream), TESSALLOC_OK);
  }

  tessalloc_status try_in_pool(size_t bytes, tessalloc_stream stream = kDefaultStream) const {
    void* pointer = nullptr;
    return tessalloc_pool_allocate(allocator, kPool, bytes, stream, nullptr, &pointer);
  }

  using Segments = std::map<Address, size_t>;
  Segments in_snapshot() const {
    Segments found;
    const auto add = [](void* all, const tessalloc_segment_info* segment) {
      (*static_cast<Segments*>(all))[reinterpret_cast<Address>(segment->address)] = segment->bytes;
    };
    const tessalloc_snapshot_visitor visitor{add, nullptr, &found};
    EXPECT_EQ(tessalloc_snapshot(allocator, 0, kPool, &visitor), TESSALLOC_OK);
    return found;
  }

  size_t pool_bytes() const {
    size_t total = 0;
    for (const auto& [address, bytes] : in_snapshot()) total += bytes;
    return total;
  }

  // Leaves 200 MiB in idle segments, though at most 80 MiB were live.
  void outgrow_buffers() {
    for (const size_t mib : {20U, 40U, 60U, 80U}) drop(make_in(kPool, mib * kMiB, kDefaultStream));
  }

  Segments from_source;
};

TEST_F(RegrownPool, IdleSegmentsMakeRoomForLargerWeightsOnAnyStream) {
  for (const Kind kind : {kOwnAllocator, kPlain, kNoSplit, kMapped}) {
    for (const bool on_other_streams : {false, true}) {
      SCOPED_TRACE(std::to_string(kind) + (on_other_streams ? " on other streams" : ""));
      begin(kind);
      Mirror mirror(allocator);
      std::vector<Tensor> weights;
      while (weights.size() < 10) weights.push_back(make_in(kPool, 20 * kMiB, kDefaultStream));
      for (Tensor& weight : weights) {
        const tessalloc_stream stream = on_other_streams ? new_stream() : kDefaultStream;
        drop(std::exchange(weight, make_in(kPool, 22 * kMiB, stream)));
      }
      mirror.check(0);
      EXPECT_GE(reserved(), 220 * kMiB);
      EXPECT_EQ(stats().ooms, 0);
      EXPECT_EQ(from_source, kind == kOwnAllocator ? in_snapshot() : Segments());
      EXPECT_EQ(try_in_pool(38 * kMiB), TESSALLOC_OUT_OF_MEMORY);
      drop(weights);
    }
  }
}

TEST_F(RegrownPool, WhatItHasHadInUseIsKeptFromOtherRequests) {
  begin(kPlain);
  std::vector<Tensor> weights;
  while (weights.size() < 12) weights.push_back(make_in(kPool, 20 * kMiB, kDefaultStream));
  drop(weights);
  EXPECT_EQ(try_allocate(30 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_EQ(pool_bytes(), 240 * kMiB);
}

TEST_F(RegrownPool, OnlyItsOwnRequestTakesThemAndOnlyWhatItNeeds) {
  begin(kOwnAllocator);
  std::vector<Tensor> weights;
  while (weights.size() < 12) weights.push_back(make_in(kPool, 20 * kMiB, kDefaultStream));
  drop(weights);
  EXPECT_EQ(try_allocate(30 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_EQ(try_in_pool(kGiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_EQ(from_source.size(), 12U);
  EXPECT_EQ(try_in_pool(30 * kMiB), TESSALLOC_OK);
  EXPECT_EQ(reserved(), 230 * kMiB);
}

TEST_F(RegrownPool, OtherRequestsGetOnlyWhatItHoldsBeyondItsPeak) {
  begin(kPlain);
  outgrow_buffers();
  EXPECT_EQ(try_allocate(kGiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_EQ(in_snapshot().size(), 4U) << "a probe takes nothing";
  Tensor first = make(100 * kMiB);
  EXPECT_EQ(in_snapshot().size(), 3U);
  EXPECT_EQ(try_allocate(100 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_GE(pool_bytes(), 80 * kMiB);
  drop(first);
  EXPECT_EQ(try_in_pool(80 * kMiB), TESSALLOC_OK);
}

TEST_F(RegrownPool, OtherRequestsGetNothingOfASourceOrOfWhatACaptureHasSeen) {
  for (const Kind kind : {kOwnAllocator, kPlain}) {
    begin(kind);
    outgrow_buffers();
    if (kind == kPlain) cuGraphDestroy(capture(kOtherPool, [] {}));
    EXPECT_EQ(try_allocate(100 * kMiB), TESSALLOC_OUT_OF_MEMORY);
    EXPECT_EQ(pool_bytes(), 200 * kMiB);
  }
}

TEST_F(RegrownPool, WhatAGraphMayUseStays) {
  for (const Kind kind : {kOwnAllocator, kPlain, kMapped}) {
    for (const bool made_in_capture : {false, true}) {
      SCOPED_TRACE(std::to_string(kind) + (made_in_capture ? " in the capture" : " before it"));
      begin(kind == kOwnAllocator && made_in_capture ? kPlain : kind);
      Tensor used = made_in_capture ? Tensor() : make_in(kPool, 150 * kMiB, capturing);
      finish_all();
      CUgraph graph = capture(made_in_capture ? kPool : kOtherPool, [&] {
        if (made_in_capture) used = make_in(kPool, 150 * kMiB, capturing);
        used.verify(capturing);
      });
      finish(replay(graph));
      drop(used);
      EXPECT_EQ(try_in_pool(160 * kMiB), TESSALLOC_OUT_OF_MEMORY);
      EXPECT_EQ(reserved(), 150 * kMiB);
      finish(replay(graph));
    }
  }
}

TEST_F(RegrownPool, SegmentsThatAreYoungerThanEveryCaptureStillGo) {
  begin(kOwnAllocator);
  drop(make_in(kPool, 20 * kMiB, kDefaultStream));
  cuGraphDestroy(capture(kOtherPool, [] {}));
  drop(make_in(kPool, 150 * kMiB, kDefaultStream));
  EXPECT_EQ(try_in_pool(160 * kMiB), TESSALLOC_OK);
  EXPECT_EQ(reserved(), 180 * kMiB);
}

TEST_F(Pools, AGraphKeepsItsPagesThroughPressureAndFlushes) {
  start_busy(128 * kMiB);
  Tensor output;
  CUgraph graph = capture(kPool, [&] {
    drop({make_in(kPool, 30 * kMiB, capturing), make_in(kPool, 1000, capturing)});
    output = make_in(kPool, 8 * kMiB, capturing);
  });
  churn();
  EXPECT_EQ(reserved(), 32 * kMiB);
  finish(replay(graph));
  churn();
  release(kPool);
  churn();
  EXPECT_EQ(reserved(), 30 * kMiB);  // the output's handle
  drop(output);
  churn();
  EXPECT_EQ(reserved(), 0U);
}

TEST_F(Pools, GrowingSizesReuseTheSameAddresses) {
  start_busy(128 * kMiB);
  capture(kPool, [&] {
    for (size_t size = 3 * kMiB; size <= 120 * kMiB; size += 9 * kMiB)
      drop(make_in(kPool, size, capturing));
  });
  EXPECT_EQ(reserved(), 120 * kMiB);
}

TEST_F(Pools, GraphsShareOnlyAPoolThatTheyBothName) {
  start_busy(128 * kMiB);
  std::vector<void*> pointers;
  for (const tessalloc_pool pool : {kPool, kPool, kOtherPool}) {
    capture(pool, [&] {
      const Tensor temporary = make_in(pool, 16 * kMiB, capturing);
      pointers.push_back(temporary.pointer);
      drop(temporary);
    });
  }
  EXPECT_EQ(pointers[0], pointers[1]);
  EXPECT_EQ(reserved(), 32 * kMiB);
  release(kPool);
  churn();
  EXPECT_EQ(reserved(), 32 * kMiB);
  release(kPool);
  churn();
  EXPECT_EQ(reserved(), 16 * kMiB);
}

TEST_F(Pools, ADestroyedGraphsPendingReplayIsWaitedFor) {
  start_busy(64 * kMiB);
  replay(capture(kPool, [&] { drop(make_in(kPool, 60 * kMiB, capturing)); }));
  release(kPool);
  drop(make(60 * kMiB));
  EXPECT_EQ(simgpu_calls("cuEventSynchronize"), 1U);
}

TEST_F(Pools, AFailedCaptureThatIsNeverClosedHoldsNothingUp) {
  start_busy(64 * kMiB);
  tessalloc_pool_retain(allocator, 0, kOtherPool, nullptr);
  tessalloc_pool_open(allocator, kOtherPool, capturing);
  replay(capture(kPool, [&] { drop(make_in(kPool, 60 * kMiB, capturing)); }));
  release(kPool);
  // Another thread cannot know that no capture is about to begin.
  EXPECT_EQ(std::async(std::launch::async, [&] { return try_allocate(60 * kMiB); }).get(),
            TESSALLOC_OUT_OF_MEMORY);
  drop(make(60 * kMiB));
}

TEST_F(Pools, RecapturingWithoutAFlushNeverFillsTheDevice) {
  start_busy(64 * kMiB);
  for (uint64_t round = 1; round <= 20; ++round) {
    replay(capture({round, 0}, [&] { drop(make_in({round, 0}, 24 * kMiB, capturing)); }));
    release({round, 0});
  }
}

TEST_F(Pools, BranchesOfACaptureShareNothing) {
  start_busy(128 * kMiB);
  const tessalloc_stream branch = new_stream();
  CUgraph graph = capture(kPool, [&] {
    const Tensor input = make_in(kPool, 8 * kMiB, capturing);
    wait_for(branch, capturing);
    drop(make_in(kPool, 8 * kMiB, branch));
    input.verify(branch);
    tessalloc_record_stream(allocator, input.pointer, branch);
    drop(input);
    drop(make_in(kPool, 8 * kMiB, capturing));
    wait_for(capturing, branch);
  });
  finish(replay(graph));
  finish(branch);
  drop(make(512));
  EXPECT_EQ(stats().active_blocks[TESSALLOC_ALL].current, 0);
}

TEST_F(Pools, ACaptureOnAFullDeviceBorrowsIdlePages) {
  start_busy(128 * kMiB);
  Mirror mirror(allocator);
  const auto survivors = fragment(16, 8 * kMiB);
  CUgraph graph = capture(kPool, [&] {
    drop({make_in(kPool, 40 * kMiB, capturing), make_in(kPool, 100, capturing)});
    drop(make(12 * kMiB));
  });
  mirror.check(0);
  EXPECT_EQ(simgpu_unmapped_bytes(), 0U);
  replay(graph);
  churn();
  replay(graph);
  release(kPool);
  drop(make(64 * kMiB));
  mirror.check(0);
  drop(survivors);
}

TEST_F(Pools, ARefusalLeavesTheCaptureValid) {
  start_busy(64 * kMiB);
  simgpu_set_driver_version(12040);  // so nothing says when that work ends
  drop(make(40 * kMiB, new_stream()));
  capture(kPool, [&] {
    void* pointer = nullptr;
    EXPECT_EQ(tessalloc_pool_allocate(allocator, kPool, 40 * kMiB, capturing, nullptr, &pointer),
              TESSALLOC_OUT_OF_MEMORY);
    drop(make_in(kPool, 20 * kMiB, capturing));
    EXPECT_EQ(try_allocate(38 * kMiB), TESSALLOC_OUT_OF_MEMORY);
    EXPECT_THAT(tessalloc_last_error(),
                HasSubstr("Private pools (CUDA graphs, MemPool) keep 20.00 MiB"));
    EXPECT_THAT(tessalloc_last_error(), HasSubstr("A CUDA graph is being captured"));
    EXPECT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
  });
}

TEST_F(Pools, OtherThreadsGoOnDuringACapture) {
  start_busy(64 * kMiB);
  const tessalloc_stream reader = new_stream();
  capture(kPool, [&] {
    drop(make_in(kPool, 8 * kMiB, capturing));
    std::async(std::launch::async, [&] {
      for (int i = 0; i < 20; ++i) {
        const Tensor tensor = make(24 * kMiB);
        tessalloc_record_stream(allocator, tensor.pointer, reader);
        drop(tensor);
      }
    }).get();
  });
}

TEST_F(Pools, AnOrdinaryBlockFreedInACaptureStaysWithTheGraph) {
  start_busy(64 * kMiB);
  const Tensor input = make(16 * kMiB, capturing);
  finish(capturing);
  CUgraph graph = capture(kPool, [&] { drop(input); });
  churn();
  replay(graph);
  release(kPool);
  drop(make(64 * kMiB));
}

TEST_F(Pools, ACaptureThatNobodyAnnouncedIsServedAndLeftAlone) {
  start_busy(64 * kMiB);
  drop(make(64 * kMiB));
  drop(make(2 * kMiB, new_stream()));  // which has to learn that the first is finished with
  CUgraph graph = capture_unannounced([&] { drop(make(16 * kMiB, capturing)); });
  churn();
  finish(replay(graph));
  EXPECT_EQ(reserved(), 16 * kMiB);
}

TEST_F(Pools, SuchACaptureKeepsWhatItFindsInTheCacheUntilItsGraphIsDestroyed) {
  start_busy(128 * kMiB);
  const Tensor earlier = make(8 * kMiB, capturing);
  drop(make(16 * kMiB, capturing));
  finish_all();
  CUgraph graph = capture_unannounced([&] {
    drop(make(16 * kMiB, capturing));
    earlier.fill();
    drop(earlier);
  });
  churn();
  finish(replay(graph));
  EXPECT_GE(reserved(), 24 * kMiB);
  in_context(0, [&] { cuGraphDestroy(graph); });
  finish_all();
  churn();
  EXPECT_EQ(reserved(), 0U);
}

TEST_F(Pools, PlainSegmentsComeFirstOnlyUntilTheyWasteMuch) {
  start_busy(kGiB);
  ASSERT_EQ(tessalloc_pool_retain(allocator, 0, kPool, nullptr), TESSALLOC_OK);
  tessalloc_pool_set_option(allocator, 0, kPool, TESSALLOC_POOL_PLAIN_FIRST, 1);
  capture(kPool, [&] {
    drop(make_in(kPool, 20 * kMiB, capturing));
    EXPECT_EQ(simgpu_calls("cuMemCreate"), simgpu_calls("cuMemRelease"));
    for (size_t mib = 30; mib <= 300; mib += 10) drop(make_in(kPool, mib * kMiB, capturing));
  });
  EXPECT_LE(reserved(), 700 * kMiB);  // of nearly 5 GiB that plain segments would take
}

TEST_F(Pools, ThousandsFitIntoTheAddressSpace) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "TSan leaves a process only a small part of its address space";
#endif
  start_busy(80 * kGiB);
  for (uint64_t id = 1; id <= 2500; ++id) {
    ASSERT_EQ(tessalloc_pool_retain(allocator, 0, {id, 0}, nullptr), TESSALLOC_OK);
    make_in({id, 0}, 2 * kMiB, capturing);
    if (id == 1) simgpu_hold_work(0);
  }
  EXPECT_EQ(reserved(), 5000 * kMiB);
}

TEST_F(Pools, ABlockCanBeHadAgainAtItsAddress) {
  start_busy(128 * kMiB);
  ASSERT_EQ(tessalloc_pool_retain(allocator, 0, kPool, nullptr), TESSALLOC_OK);
  for (const tessalloc_pool pool : {kPool, tessalloc_pool{}}) {
    for (const size_t size : {size_t{700}, 100 * kKiB, 5 * kMiB}) {
      const std::vector blocks = {make_in(pool, size, capturing), make_in(pool, size, capturing),
                                  make_in(pool, size, capturing)};
      void* again = nullptr;
      const auto retake = [&](void* address) {
        return tessalloc_pool_allocate(allocator, pool, size, capturing, address, &again);
      };
      EXPECT_EQ(retake(blocks[1].pointer), TESSALLOC_INVALID_ARGUMENT);
      tessalloc_record_stream(allocator, blocks[1].pointer, kDefaultStream);
      drop(blocks);
      EXPECT_EQ(retake(static_cast<char*>(blocks[1].pointer) + 8), TESSALLOC_INVALID_ARGUMENT);
      ASSERT_EQ(retake(blocks[1].pointer), TESSALLOC_OK) << tessalloc_last_error();
      EXPECT_EQ(again, blocks[1].pointer);
      EXPECT_NE(make_in(pool, size, capturing).pointer, again);
    }
  }
}

TEST_F(Pools, ASourceIsAskedAgainOnceIdlePagesHaveGone) {
  start_busy(64 * kMiB);
  const auto allocate = [](void*, size_t bytes) {
    CUdeviceptr pointer = 0;
    in_context(0, [&] { cuMemAlloc(&pointer, bytes); });
    return reinterpret_cast<void*>(pointer);
  };
  const auto free = [](void*, void* pointer) {
    in_context(0, [&] { cuMemFree(reinterpret_cast<CUdeviceptr>(pointer)); });
  };
  bool closed = false;
  const tessalloc_source source{allocate, free,
                                [](void* flag) { *static_cast<bool*>(flag) = true; }, &closed};
  ASSERT_EQ(tessalloc_pool_retain(allocator, 0, kPool, &source), TESSALLOC_OK);
  EXPECT_EQ(tessalloc_pool_retain(allocator, 0, kPool, &source), TESSALLOC_INVALID_ARGUMENT);
  drop(make(64 * kMiB));
  const Tensor outliving = make_in(kPool, 40 * kMiB, kDefaultStream);
  EXPECT_EQ(reserved(), 64 * kMiB);
  release(kPool);
  churn();
  EXPECT_FALSE(closed);
  drop(outliving);
  churn();
  EXPECT_TRUE(closed);
}

TEST_F(Pools, OptionsGivePlainWholeOrSpareMemory) {
  start_busy(64 * kMiB);
  ASSERT_EQ(tessalloc_pool_retain(allocator, 0, kPool, nullptr), TESSALLOC_OK);
  tessalloc_pool_set_option(allocator, 0, kPool, TESSALLOC_POOL_NO_SPLIT, 1);
  drop(make_in(kPool, 40 * kMiB, kDefaultStream));
  const Tensor whole = make_in(kPool, 3 * kMiB, kDefaultStream);
  tessalloc_location location;
  ASSERT_EQ(tessalloc_locate(allocator, whole.pointer, &location, sizeof location), TESSALLOC_OK);
  EXPECT_EQ(location.plain_base, whole.pointer);
  EXPECT_EQ(location.bytes, 40 * kMiB);
  drop(whole);
  EXPECT_EQ(try_allocate(30 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  tessalloc_pool_set_option(allocator, 0, kPool, TESSALLOC_POOL_USE_ON_OOM, 1);
  EXPECT_EQ(make(30 * kMiB).pointer, whole.pointer);
}

TEST_F(Pools, MisuseIsNamed) {
  start_busy(64 * kMiB);
  void* pointer = nullptr;
  EXPECT_EQ(tessalloc_pool_allocate(allocator, kPool, 1, capturing, nullptr, &pointer),
            TESSALLOC_INVALID_ARGUMENT);
  EXPECT_THAT(tessalloc_last_error(), HasSubstr("pool (1, 0) does not exist"));
  EXPECT_EQ(tessalloc_pool_retain(allocator, 0, {}, nullptr), TESSALLOC_INVALID_ARGUMENT);
  ASSERT_EQ(tessalloc_pool_retain(allocator, 0, kPool, nullptr), TESSALLOC_OK);
  EXPECT_EQ(tessalloc_pool_close(allocator, 0, kPool), TESSALLOC_INVALID_ARGUMENT);
  release(kPool);
  EXPECT_EQ(tessalloc_pool_release(allocator, 0, kPool), TESSALLOC_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace tessalloc
