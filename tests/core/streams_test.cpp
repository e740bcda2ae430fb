#include <future>
#include <thread>

#include "fixture.h"

namespace tessalloc {
namespace {

class Streams : public AllocatorTest {
 protected:
  void start_busy(size_t capacity, int devices = 1) {
    start(capacity, nullptr, devices);
    simgpu_hold_work(1);
  }

  // Leaves a read pending on `reader` when it frees the block.
  void drop_while_read(const Tensor& tensor, tessalloc_stream reader) const {
    finish(tensor.stream);
    ASSERT_EQ(tessalloc_record_stream(allocator, tensor.pointer, reader), TESSALLOC_OK);
    tensor.verify(reader);
    drop(tensor);
  }
};

TEST_F(Streams, OneStreamReusesAtOnceWithoutAnyDriverCall) {
  start_busy(256 * kMiB);
  const Tensor first = make(8 * kMiB);
  const size_t calls = simgpu_calls("cuCtxGetCurrent");  // precedes every other call
  drop(first);
  EXPECT_EQ(make(8 * kMiB).pointer, first.pointer);
  EXPECT_EQ(simgpu_calls("cuCtxGetCurrent"), calls);
}

TEST_F(Streams, FinishedMemoryChangesStreamsForFree) {
  start_busy(256 * kMiB);
  const tessalloc_stream side = new_stream();
  drop(make(64 * kMiB));
  finish(kDefaultStream);
  const size_t calls = simgpu_memory_calls();
  make(64 * kMiB, side);
  EXPECT_EQ(simgpu_memory_calls(), calls);
  EXPECT_EQ(simgpu_host_waits(), 0U);
}

TEST_F(Streams, AFinishedBlockChangesStreamsWholeAndThenWithoutAnEvent) {
  for (const size_t bytes : {64 * kKiB, 2 * kMiB}) {
    start_busy(256 * kMiB);
    const tessalloc_stream side = new_stream();
    const tessalloc_stream third = new_stream();
    drop(make(8 * bytes));
    finish(kDefaultStream);
    make(bytes, side);
    const size_t calls = simgpu_calls("cuCtxGetCurrent");
    make(bytes, side);
    EXPECT_EQ(simgpu_calls("cuCtxGetCurrent"), calls);

    drop(make(kKiB));  // which the next miss would fence, if it had to ask the device
    const size_t events = simgpu_calls("cuCtxRecordEvent");
    make(bytes, third);
    EXPECT_EQ(simgpu_calls("cuCtxRecordEvent"), events);
  }
}

TEST_F(Streams, WithRoomToSpareStreamsAreNotSerialised) {
  start_busy(256 * kMiB);
  drop(make(64 * kMiB));
  make(64 * kMiB, new_stream());
  EXPECT_EQ(reserved(), 128 * kMiB);
  EXPECT_EQ(simgpu_calls("cuEventSynchronize") + simgpu_calls("cuStreamWaitEvent"), 0U);
}

TEST_F(Streams, UnderPressureTheHostWaitsAndTheBlockIsReadyForAnyStream) {
  start_busy(64 * kMiB);
  drop(make(64 * kMiB));
  Tensor tensor{nullptr, 64 * kMiB, new_stream()};
  ASSERT_EQ(tessalloc_allocate(allocator, tensor.bytes, new_stream(), &tensor.pointer),
            TESSALLOC_OK);
  tensor.fill();  // as a library with its own stream would, since the allocating one has no work
  EXPECT_EQ(stats().host_waits, 1);
  EXPECT_EQ(simgpu_host_waits(), 1U);
}

TEST_F(Streams, AnOomThatNoWaitCouldAvertDoesNotWait) {
  start_busy(64 * kMiB);
  fragment(4, 16 * kMiB);
  EXPECT_EQ(try_allocate(32 * kMiB + 1), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_EQ(stats().device_syncs, 0);
}

TEST_F(Streams, BorrowedPagesWaitForTheirLastUser) {
  start_busy(64 * kMiB);
  fragment(8, 8 * kMiB);
  const tessalloc_stream side = new_stream();
  drop(make(32 * kMiB, side));
  finish(side);
  EXPECT_EQ(simgpu_calls("cuEventSynchronize"), 1U);
  EXPECT_EQ(stats().device_syncs, 0);
}

TEST_F(Streams, HostWaitsAgreeWithTheDevice) {
  start_busy(64 * kMiB);
  fragment(8, 8 * kMiB);
  drop(make(32 * kMiB));
  ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
  EXPECT_EQ(stats().host_waits, 9);  // eight mappings behind the first fill, and the flush
  EXPECT_EQ(simgpu_host_waits(), 9U);
}

TEST_F(Streams, ARecordedBlockRestsUntilItsReadersFinish) {
  for (const size_t bytes : {kKiB, 8 * kMiB}) {
    start_busy(256 * kMiB);
    const tessalloc_stream first = new_stream();
    const tessalloc_stream second = new_stream();
    const Tensor tensor = make(bytes);
    finish(kDefaultStream);
    tessalloc_record_stream(allocator, tensor.pointer, first);
    tensor.verify(first);
    drop_while_read(tensor, second);
    EXPECT_EQ(stats().allocated_bytes[TESSALLOC_ALL].current, 0);
    EXPECT_EQ(stats().active_bytes[TESSALLOC_ALL].current, bytes);
    finish(second);
    EXPECT_NE(make(bytes).pointer, tensor.pointer);
    finish(first);
    EXPECT_EQ(make(bytes).pointer, tensor.pointer);
  }
}

TEST_F(Streams, ARecordedBlockServesAFullDeviceAfterAWaitForItsReaderAlone) {
  start_busy(64 * kMiB);
  const tessalloc_stream stuck = new_stream();
  const Tensor inbox = make(2 * kMiB, stuck);
  simgpu_set_stuck(0, stuck.handle, 1);
  drop_while_read(make(62 * kMiB), new_stream());
  drop(make(62 * kMiB));
  EXPECT_EQ(simgpu_calls("cuEventSynchronize"), 1U);
  simgpu_set_stuck(0, stuck.handle, 0);
  drop(inbox);
}

TEST_F(Streams, AnotherDevicesStreamCanBeRecorded) {
  start_busy(256 * kMiB, 2);
  ASSERT_EQ(tessalloc_allow_peer(allocator, 0, 1), TESSALLOC_OK);
  const Tensor tensor = make(8 * kMiB);
  drop_while_read(tensor, {nullptr, 1, 1});
  EXPECT_NE(make(8 * kMiB).pointer, tensor.pointer);
}

TEST_F(Streams, AStuckStreamHoldsBackOnlyItsOwnBlocks) {
  start_busy(256 * kMiB);
  const tessalloc_stream stuck = new_stream();
  const tessalloc_stream moving = new_stream();
  simgpu_set_stuck(0, stuck.handle, 1);
  drop_while_read(make(8 * kMiB), stuck);
  for (int i = 0; i < 100; ++i) {
    drop_while_read(make(8 * kMiB), moving);
    finish(moving);
  }
  EXPECT_EQ(reserved(), 16 * kMiB);
  simgpu_set_stuck(0, stuck.handle, 0);
}

TEST_F(Streams, ADestroyedStreamIsNeverTouchedYetGivesItsMemoryUp) {
  start_busy(64 * kMiB);
  for (int i = 0; i < 200; ++i) {
    const tessalloc_stream brief = new_stream(0, false);
    const Tensor tensor = make(24 * kMiB, brief);
    in_context(0, [&] { cuStreamDestroy(handle_of(brief)); });
    EXPECT_EQ(tessalloc_free(allocator, tensor.pointer), TESSALLOC_OK);
  }
  drop(make(64 * kMiB));
  EXPECT_LE(simgpu_reservations(), 2U);
}

TEST_F(Streams, ANewStreamEachStepHoardsNothing) {
  start(kGiB);
  for (int i = 0; i < 200; ++i) {
    const tessalloc_stream stream = new_stream();
    drop({make(32 * kMiB, stream), make(32 * kMiB, stream)});
  }
  EXPECT_EQ(reserved(), 64 * kMiB);
}

TEST_F(Streams, ThePerThreadStreamIsAnotherInEachThread) {
  start_busy(256 * kMiB);
  const tessalloc_stream per_thread{CU_STREAM_PER_THREAD, 0, 1};
  const Tensor mine = make(8 * kMiB, per_thread);
  drop(mine);
  std::thread([&] { EXPECT_NE(make(8 * kMiB, per_thread).pointer, mine.pointer); }).join();
  EXPECT_EQ(make(8 * kMiB, per_thread).pointer, mine.pointer);
}

TEST_F(Streams, HundredsOfShortLivedOnesHoardNeitherMemoryNorAddresses) {
  start_busy(8 * kGiB);
  for (int i = 0; i < 500; ++i) {
    const tessalloc_stream brief = new_stream(0, false);
    drop({make(100 * kMiB, brief), make(512 * static_cast<size_t>(1 + i % 64), brief)});
    in_context(0, [&] { cuStreamDestroy(handle_of(brief)); });
    simgpu_end_step();
  }
  EXPECT_LE(simgpu_peak(0), 400 * kMiB);
  EXPECT_LE(simgpu_reservations(), 3U);
  EXPECT_EQ(stats().device_syncs, 0);
}

TEST_F(Streams, ACrowdsPendingBlocksServeNoStreamEarly) {
  start_busy(8 * kGiB);
  std::vector<tessalloc_stream> crowd;
  for (int i = 0; i < 300; ++i) drop(make(10 * kMiB, crowd.emplace_back(new_stream())));
  for (const tessalloc_stream& stream : crowd) drop(make(10 * kMiB, stream));
  finish_all();
  const size_t before = reserved();
  make(2000 * kMiB);
  EXPECT_EQ(reserved(), before);
}

TEST_F(Streams, FreeAndCachedAllocationGoOnWhileAMappingBlocks) {
  start_busy(256 * kMiB);
  const Tensor cached = make(8 * kMiB);
  simgpu_block_mappings(1);
  simgpu_set_stuck(0, nullptr, 1);
  auto growing = std::async(std::launch::async, [&] { return try_allocate(64 * kMiB); });
  while (simgpu_blocked_threads() == 0) std::this_thread::yield();

  drop(cached);
  EXPECT_EQ(make(8 * kMiB).pointer, cached.pointer);
  EXPECT_EQ(stats().allocated_blocks[TESSALLOC_ALL].current, 1);
  simgpu_set_stuck(0, nullptr, 0);
  EXPECT_EQ(growing.get(), TESSALLOC_OK);
}

}  // namespace
}  // namespace tessalloc
