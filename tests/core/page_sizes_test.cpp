// Jobs on which one size of page, or one fixed slack, loses to a stock allocator.
#include <random>

#include "fixture.h"
#include "policy/remap_budget.h"

namespace tessalloc {
namespace {

class Sizing : public AllocatorTest {
 protected:
  // With no pattern in it, since these tests take tens of GiB.
  void* take(size_t bytes) const {
    void* pointer = nullptr;
    tessalloc_allocate(allocator, bytes, kDefaultStream, &pointer);
    return pointer;
  }

  void give(const std::vector<void*>& blocks) const {
    for (void* block : blocks) ASSERT_EQ(tessalloc_free(allocator, block), TESSALLOC_OK);
  }

  size_t live() const {
    return static_cast<size_t>(stats().allocated_bytes[TESSALLOC_ALL].current);
  }

  // Returns the driver's memory calls for the second half of the tokens.
  size_t decode(size_t tokens) {
    constexpr size_t kToken = 64 * kKiB;
    size_t length = 3000;
    std::vector<void*> cache(64);
    for (void*& layer : cache) layer = take(length * kToken);
    size_t calls = 0;
    for (size_t token = 0; token < tokens; ++token, ++length) {
      if (token == tokens / 2) calls = simgpu_memory_calls();
      for (void*& layer : cache) {
        give({std::exchange(layer, take((length + 1) * kToken))});
        give({take(4 * length * kToken), take(4 * length * kToken)});
      }
    }
    return simgpu_memory_calls() - calls;
  }

  // Each step takes blocks of these sizes, frees them and empties the cache. Returns the handles
  // that the sixth creates.
  size_t creates_after_flushes(const std::vector<size_t>& sizes) const {
    size_t before = 0;
    for (int step = 0; step < 6; ++step) {
      before = simgpu_calls("cuMemCreate");
      std::vector<void*> blocks;
      for (const size_t size : sizes) EXPECT_TRUE(blocks.emplace_back(take(size)));
      give(blocks);
      EXPECT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
      EXPECT_EQ(reserved(), 0U);
    }
    return simgpu_calls("cuMemCreate") - before;
  }
};

class Survivors : public Sizing, public testing::WithParamInterface<std::pair<size_t, size_t>> {};

TEST_P(Survivors, DoNotPinThePagesOfTheBlocksBetweenThem) {
  const auto [survivor, temporary] = GetParam();
  start(24 * kGiB);
  std::vector<void*> temporaries;
  while (live() < 16 * kGiB) {
    temporaries.push_back(take(temporary));
    ASSERT_TRUE(take(survivor));
  }
  give(temporaries);
  ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
  EXPECT_LE(reserved(), live() + live() / 8);
}

INSTANTIATE_TEST_SUITE_P(, Survivors,
                         testing::Values(std::pair{2 * kMiB, 32 * kMiB},
                                         std::pair{1126 * kKiB, 24 * kMiB},
                                         std::pair{9 * kMiB, 21 * kMiB},
                                         std::pair{12 * kMiB, 50 * kMiB}));

TEST_F(Sizing, KeptTensorsAmongTemporariesFillTheDevice) {
  start(24 * kGiB);
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  void* temporary = nullptr;
  for (bool fits = true; fits;) {
    const size_t size = kMiB + random() % (5 * kMiB);
    give({std::exchange(temporary, take(3 * size))});
    fits = temporary && take(size);
  }
  EXPECT_GE(live(), 24 * kGiB / 100 * 99);
}

TEST_F(Sizing, DecodingStopsRemappingOnARoomyDevice) {
  start(80 * kGiB);
  EXPECT_LE(decode(80), 40U);
}

// How many loans of 100 MiB a job of 10 GiB makes before it earns slack.
size_t loans_within_budget(size_t page, bool pages_are_fine) {
  constexpr size_t kLoan = 100 * kMiB;
  RemapBudget budget;
  size_t loans = 1;
  while (budget.settle({loans * kLoan, loans * kLoan / page, 0, 0}, 10 * kGiB, pages_are_fine) == 0)
    ++loans;
  return loans - 1;
}

TEST(Remapping, IsPricedByItsHandlesWherePagesAreCutFinely) {
  EXPECT_EQ(loans_within_budget(50 * kMiB, true), 25U);
  EXPECT_EQ(loans_within_budget(20 * kMiB, true), 25U);
  EXPECT_EQ(loans_within_budget(4 * kMiB, true), 5U);
  EXPECT_EQ(loans_within_budget(4 * kMiB, false), 25U);
}

TEST_F(Sizing, ASlackThatTheUserHasSetStaysAsItIs) {
  start(80 * kGiB, "slack:1%");
  EXPECT_GT(decode(80), 400U);
}

TEST_F(Sizing, EmptyCacheInEveryStepCostsFewHandlesAndGivesAllBack) {
  start(80 * kGiB);
  EXPECT_LE(creates_after_flushes({kGiB, 700 * kMiB + 512, 300 * kMiB}), 6U);
}

TEST_F(Sizing, EmptyCacheInEveryStepCostsFewHandlesOnATinyDevice) {
  start(kGiB);
  EXPECT_LE(creates_after_flushes(std::vector(9, 100 * kMiB)), 64U);
}

TEST_F(Sizing, SurvivorsOnATinyDevicePinOnlyThemselvesAfterEmptyCache) {
  start(kGiB);
  creates_after_flushes({900 * kMiB});
  std::vector<void*> temporaries;
  for (int i = 0; i < 50; ++i) {
    ASSERT_TRUE(temporaries.emplace_back(take(8 * kMiB)));
    ASSERT_TRUE(take(8 * kMiB));
  }
  give(temporaries);
  EXPECT_TRUE(take(600 * kMiB));
}

TEST_F(Sizing, APageSizeThatTheUserHasSetHoldsAfterEmptyCache) {
  start(8 * kGiB, "page_size:4MiB");
  EXPECT_EQ(creates_after_flushes({kGiB}), 256U);
}

TEST_F(Sizing, TheFirstHalfOfALargeDeviceTakesHalfTheHandlesOfExpandableSegments) {
  start(80 * kGiB);
  for (int i = 0; i < 40; ++i) ASSERT_TRUE(take(1000 * kMiB));
  const size_t of_expandable_segments = live() / (20 * kMiB);
  EXPECT_LE(simgpu_calls("cuMemCreate"), of_expandable_segments * 51 / 100);
}

TEST_F(Sizing, GrowthAsksOnceHowMuchIsFree) {
  start(80 * kGiB);
  ASSERT_TRUE(take(kGiB));
  const size_t before = simgpu_calls("cuMemGetInfo");
  for (int i = 0; i < 10; ++i) ASSERT_TRUE(take(kGiB));
  EXPECT_EQ(simgpu_calls("cuMemGetInfo") - before, 10U);
}

TEST_F(Sizing, AJobThatEmptiesTheCacheStillFitsALargerBatchLater) {
  start(16 * kGiB);
  for (int step = 0; step < 6; ++step) {
    give({take(8 * kGiB)});
    for (int i = 0; i < 4; ++i) {
      void* temporary = take(kGiB + 512);
      ASSERT_TRUE(take(50 * kMiB));
      give({temporary});
    }
    ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
  }
  EXPECT_TRUE(take(16 * kGiB / 100 * 97 - live()));
}

TEST_F(Sizing, IdlePagesOfTheWrongSizesAreCreatedAnew) {
  start(8 * kGiB, "headroom:0");
  std::vector<void*> blocks;
  while (void* block = take(128 * kMiB)) blocks.push_back(block);
  give(blocks);
  size_t small_bytes = 0;
  while (take(kMiB)) small_bytes += kMiB;
  EXPECT_EQ(small_bytes, 8 * kGiB);
}

}  // namespace
}  // namespace tessalloc
