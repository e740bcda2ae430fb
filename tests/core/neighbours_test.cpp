// The headroom, what a refused neighbour is given, and forks.
// tests/python/test_neighbours.py tests the preloaded library that asks for it.

#include <future>
#include <thread>

#include "api/handle.h"
#include "fixture.h"
#include "process.h"

namespace tessalloc {
namespace {

class Neighbours : public AllocatorTest {
 protected:
  bool yields(size_t bytes, std::chrono::milliseconds patience = std::chrono::seconds(60)) const {
    return allocator->device(0).release().yield_to_neighbour(bytes, patience);
  }
};

TEST_F(Neighbours, IdlePagesServeBeforeTheHeadroomDoes) {
  start(128 * kMiB, "headroom:32MiB,slack:1000%");
  fragment(12, 8 * kMiB);
  make(20 * kMiB);
  EXPECT_EQ(reserved(), 96 * kMiB);
}

TEST_F(Neighbours, TheHeadroomCausesNoOomAndComesBack) {
  for (const char* settings : {"headroom:32MiB", "headroom:32MiB,segments:plain"}) {
    start(128 * kMiB, settings);
    const Tensor kept = make(64 * kMiB);
    drop({make(32 * kMiB), make(32 * kMiB)});
    EXPECT_EQ(reserved(), 96 * kMiB) << settings;
    drop(kept);
  }
  start(128 * kMiB, "headroom:1GiB");
  drop(make(128 * kMiB));
}

TEST_F(Neighbours, AFreeUnderPendingWorkLeavesThatToTheNextRequest) {
  start(128 * kMiB, "headroom:32MiB");
  make(512);
  simgpu_hold_work(1);
  drop(make(126 * kMiB));
  EXPECT_EQ(reserved(), 128 * kMiB);
  finish(kDefaultStream);
  make(512);
  EXPECT_EQ(reserved(), 96 * kMiB);
}

TEST_F(Neighbours, AJobThatNeedsTheHeadroomOnEveryStepKeepsIt) {
  start(128 * kMiB, "headroom:32MiB");
  const auto step = [&] {
    drop(make(120 * kMiB));
    for (int i = 0; i < 50; ++i) drop(make(4 * kMiB));
  };
  step();
  step();
  const size_t calls = simgpu_memory_calls();
  for (int i = 0; i < 200; ++i) step();
  EXPECT_EQ(simgpu_memory_calls(), calls);
  for (int i = 0; i < 10000; ++i) drop(make(4 * kMiB));
  EXPECT_EQ(reserved(), 96 * kMiB);
}

TEST_F(Neighbours, GetWhatTheyLackAndTheHeadroomButNotTheWholeCache) {
  start(128 * kMiB, "headroom:8MiB");
  simgpu_hold_work(1);
  const auto survivors = fragment(12, 10 * kMiB);
  EXPECT_FALSE(yields(100 * kMiB));
  EXPECT_EQ(reserved(), 120 * kMiB);
  EXPECT_TRUE(yields(20 * kMiB));
  EXPECT_EQ(reserved(), 100 * kMiB);
  drop(survivors);
}

TEST_F(Neighbours, GetTheMemoryOfDestroyedGraphsOnly) {
  start(64 * kMiB);
  tessalloc_pool_retain(allocator, 0, {1, 0}, nullptr);
  drop(make_in({1, 0}, 64 * kMiB, kDefaultStream));
  EXPECT_FALSE(yields(8 * kMiB));
  tessalloc_pool_release(allocator, 0, {1, 0});
  EXPECT_TRUE(yields(8 * kMiB));
}

TEST_F(Neighbours, AreNotHeldUpForGoodByAStuckStream) {
  start(64 * kMiB);
  simgpu_set_stuck(0, nullptr, 1);
  drop(make(64 * kMiB));
  EXPECT_FALSE(yields(8 * kMiB, std::chrono::milliseconds(50)));
  simgpu_set_stuck(0, nullptr, 0);
  EXPECT_TRUE(yields(8 * kMiB));
}

TEST_F(Neighbours, TheChildOfAForkTouchesNeitherLocksNorDriver) {
  SKIP_ON_WINDOWS(kNoFork);
  start();
  const Tensor tensor = make(8 * kMiB);
  tessalloc_record_stream(allocator, tensor.pointer, new_stream());
  // Another thread stops where it reports a new mapping, which is inside both locks.
  struct Pause {
    std::promise<void> reached, over;
  } pause;
  const auto stop_there = [](void* context, const tessalloc_change* change) {
    if (change->action != TESSALLOC_SEGMENT_MAPPED) return;
    static_cast<Pause*>(context)->reached.set_value();
    static_cast<Pause*>(context)->over.get_future().wait();
  };
  const tessalloc_hooks hooks{stop_there, nullptr, nullptr, &pause};
  tessalloc_set_hooks(allocator, &hooks);
  auto growing = std::async(std::launch::async, [&] { return try_allocate(32 * kMiB); });
  pause.reached.get_future().wait();
  const Fork child([&] {
    const size_t calls = simgpu_calls("cuCtxGetCurrent");
    const bool quiet = tessalloc_free(allocator, tensor.pointer) == TESSALLOC_OK &&
                       tessalloc_empty_cache(allocator) == TESSALLOC_OK &&
                       tessalloc_pool_release(allocator, 0, {1, 0}) == TESSALLOC_OK &&
                       try_allocate(1) == TESSALLOC_UNSUPPORTED;
    tessalloc_destroy(allocator);
    return quiet && simgpu_calls("cuCtxGetCurrent") == calls;
  });
  pause.over.set_value();
  EXPECT_EQ(growing.get(), TESSALLOC_OK);
  EXPECT_TRUE(child.has_succeeded());
}

TEST_F(Neighbours, AForkDoesNotWaitForOneThatWaitsForTheDevice) {
  SKIP_ON_WINDOWS(kNoFork);
  start(64 * kMiB);
  simgpu_set_stuck(0, nullptr, 1);
  drop(make(64 * kMiB));
  auto asking = std::async(std::launch::async, make_room_for_neighbour, 0, 8 * kMiB);
  while (simgpu_blocked_threads() == 0) std::this_thread::yield();
  const Fork child([] { return !make_room_for_neighbour(0, 8 * kMiB); });
  simgpu_set_stuck(0, nullptr, 0);
  EXPECT_TRUE(asking.get());  // it had not given up when the fork returned
  EXPECT_TRUE(child.has_succeeded());
}

}  // namespace
}  // namespace tessalloc
