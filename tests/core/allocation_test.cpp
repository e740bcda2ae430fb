#include <limits>
#include <string>

#include "fixture.h"

namespace tessalloc {
namespace {

using testing::HasSubstr;
using testing::StartsWith;
using Allocation = AllocatorTest;

TEST_F(Allocation, CreatingStartsNoContext) {
  start(256 * kMiB, nullptr, 2);
  EXPECT_EQ(stats(1).reserved_bytes[TESSALLOC_ALL].peak, 0);
  EXPECT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
  EXPECT_EQ(simgpu_calls("cuInit"), 0U);
  make(1, {nullptr, 1, 1});
  EXPECT_FALSE(simgpu_context_started(0));
  EXPECT_TRUE(simgpu_context_started(1));
}

TEST_F(Allocation, EverySizeIsAlignedAndRoundedTo512) {
  start();
  std::vector<Tensor> tensors;
  for (size_t bytes = 1; bytes < 3 * kMiB; bytes += 511 + bytes / 16) {
    const Tensor& tensor = tensors.emplace_back(make(bytes));
    size_t size = 0;
    ASSERT_EQ(tessalloc_block_size(allocator, tensor.pointer, &size), TESSALLOC_OK);
    EXPECT_EQ(size, round_up(bytes, 512));
    EXPECT_EQ(tensor.address() % 512, 0U);
  }
  drop(tensors);
}

TEST_F(Allocation, ZeroBytesAreNull) {
  start();
  void* pointer = &pointer;
  EXPECT_EQ(tessalloc_allocate(allocator, 0, kDefaultStream, &pointer), TESSALLOC_OK);
  EXPECT_EQ(pointer, nullptr);
  EXPECT_EQ(tessalloc_free(allocator, nullptr), TESSALLOC_OK);
}

TEST_F(Allocation, BadArgumentsAreNamed) {
  start();
  const Tensor tensor = make(4096);
  EXPECT_EQ(tessalloc_free(allocator, static_cast<char*>(tensor.pointer) + 512),
            TESSALLOC_INVALID_ARGUMENT);
  drop(tensor);
  EXPECT_EQ(tessalloc_free(allocator, tensor.pointer), TESSALLOC_INVALID_ARGUMENT);
  EXPECT_THAT(tessalloc_last_error(), StartsWith("invalid device pointer"));
  for (const int device : {-1, 1, 1000}) {
    EXPECT_EQ(try_allocate(1, {nullptr, device, 1}), TESSALLOC_INVALID_ARGUMENT);
    EXPECT_THAT(tessalloc_last_error(), HasSubstr("no device " + std::to_string(device)));
  }
  EXPECT_EQ(tessalloc_allocate(allocator, 1, kDefaultStream, nullptr), TESSALLOC_INVALID_ARGUMENT);
  EXPECT_EQ(tessalloc_empty_cache(nullptr), TESSALLOC_INVALID_ARGUMENT);
  EXPECT_STREQ(tessalloc_last_error(), "allocator is null");
}

TEST_F(Allocation, AHopelessRequestLeavesTheCacheAlone) {
  start();
  drop(make(100 * kMiB));
  const auto mapping_calls = [] { return simgpu_memory_calls() - simgpu_calls("cuMemAlloc"); };
  const size_t calls = mapping_calls();
  for (const size_t bytes : {256 * kMiB + 1, kLargestSize, std::numeric_limits<size_t>::max()}) {
    EXPECT_EQ(try_allocate(bytes), TESSALLOC_OUT_OF_MEMORY);
    EXPECT_THAT(tessalloc_last_error(), StartsWith("CUDA out of memory. Tried to allocate "));
  }
  EXPECT_EQ(mapping_calls(), calls);
  EXPECT_EQ(reserved(), 100 * kMiB);
  EXPECT_EQ(stats().ooms, 3);
}

TEST_F(Allocation, AnOomNamesWhatOthersHold) {
  start();
  CUdeviceptr neighbour = 0;
  in_context(0, [&] { cuMemAlloc(&neighbour, 200 * kMiB); });
  make(10 * kMiB);
  EXPECT_EQ(try_allocate(50 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_THAT(tessalloc_last_error(), HasSubstr("256.00 MiB of which 46.00 MiB is free"));
  EXPECT_THAT(tessalloc_last_error(), HasSubstr("200.00 MiB is held by"));
  in_context(0, [&] { cuMemFree(neighbour); });
  EXPECT_EQ(try_allocate(50 * kMiB), TESSALLOC_OK);
}

TEST_F(Allocation, TheLimitCapsReservedBytes) {
  start();
  ASSERT_EQ(tessalloc_set_limit(allocator, 0, 64 * kMiB), TESSALLOC_OK);
  const auto survivors = fragment(8, 8 * kMiB);
  size_t largest = 0;
  ASSERT_EQ(tessalloc_largest_available(allocator, 0, &largest), TESSALLOC_OK);
  EXPECT_EQ(largest, 32 * kMiB);
  EXPECT_EQ(try_allocate(largest + 1), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_THAT(tessalloc_last_error(), HasSubstr("64.00 MiB allowed"));
  make(largest);
  EXPECT_EQ(reserved(), 64 * kMiB);
  ASSERT_EQ(tessalloc_set_limit(allocator, 0, SIZE_MAX), TESSALLOC_OK);
  make(100 * kMiB);
  drop(survivors);
}

TEST_F(Allocation, StatisticsFollowEachPool) {
  start();
  drop(make(3 * kMiB));
  make(1000);
  tessalloc_stats now = stats();
  EXPECT_THAT(now.allocated_bytes[TESSALLOC_ALL],
              testing::FieldsAre(1024, 3 * kMiB, 3 * kMiB + 1024, 3 * kMiB));
  EXPECT_THAT(now.requested_bytes[TESSALLOC_SMALL], testing::FieldsAre(1000, 1000, 1000, 0));
  EXPECT_THAT(now.allocated_blocks[TESSALLOC_LARGE], testing::FieldsAre(0, 1, 1, 1));
  // The slab took one of the two idle pages.
  EXPECT_THAT(now.reserved_handles[TESSALLOC_ALL], testing::FieldsAre(2, 2, 2, 0));
  EXPECT_EQ(now.reserved_bytes[TESSALLOC_SMALL].current, 2 * kMiB);
  EXPECT_EQ(now.driver_calls, simgpu_memory_calls());

  tessalloc_reset_peaks(allocator, 0);
  tessalloc_reset_totals(allocator, 0);
  drop(make(512));
  now = stats();
  EXPECT_THAT(now.allocated_bytes[TESSALLOC_ALL], testing::FieldsAre(1024, 1536, 512, 512));
  EXPECT_EQ(now.driver_calls, 0);
}

TEST_F(Allocation, AShorterStatisticsStructIsNotOverrun) {
  start();
  make(1);
  tessalloc_stats out{};
  out.ooms = 77;
  tessalloc_get_stats(allocator, 0, &out, offsetof(tessalloc_stats, ooms));
  EXPECT_EQ(out.allocated_blocks[TESSALLOC_ALL].current, 1);
  EXPECT_EQ(out.ooms, 77);
}

TEST_F(Allocation, EmptyCacheKeepsOnlyLivePages) {
  start();
  const auto survivors = fragment(16, 4 * kMiB);
  drop(make(100));
  drop(make(30 * kMiB));
  ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
  EXPECT_EQ(reserved(), 32 * kMiB);
  EXPECT_EQ(simgpu_mappings(), 16U);
  EXPECT_EQ(stats().unmapped_bytes, simgpu_unmapped_bytes());
  drop(survivors);
}

TEST_F(Allocation, ADeviceWithoutVirtualMemoryWarnsOnceAndWorks) {
  start(64 * kMiB, nullptr, 2, false);
  testing::internal::CaptureStderr();
  drop(make(30 * kMiB));
  drop(make(20 * kMiB, {nullptr, 1, 1}));
  const std::string warnings = testing::internal::GetCapturedStderr();
  EXPECT_THAT(warnings, HasSubstr("no virtual memory management"));
  EXPECT_EQ(std::count(warnings.begin(), warnings.end(), '\n'), 1);
}

TEST_F(Allocation, PlainSegmentsGoBackOnlyAsFarAsNeeded) {
  start(64 * kMiB, "segments:plain");
  drop({make(12 * kMiB), make(30 * kMiB), make(14 * kMiB)});
  make(36 * kMiB);
  EXPECT_EQ(simgpu_calls("cuMemFree"), 1U);
  EXPECT_EQ(reserved(), 62 * kMiB);
}

TEST_F(Allocation, PeersReachPresentAndFuturePages) {
  start(64 * kMiB, nullptr, 2);
  const tessalloc_stream peer{nullptr, 1, 1};
  const auto survivors = fragment(8, 8 * kMiB);
  drop(make(16 * kMiB));  // leaves aliases
  survivors[0].verify(peer);
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("not open to its device"));

  ASSERT_EQ(tessalloc_allow_peer(allocator, 0, 1), TESSALLOC_OK);
  survivors[0].verify(peer);
  make(32 * kMiB).verify(peer);
  EXPECT_EQ(tessalloc_allow_peer(allocator, 0, 2), TESSALLOC_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace tessalloc
