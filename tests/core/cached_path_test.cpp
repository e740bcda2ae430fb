// A binary of its own, since it replaces operator new.
#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <new>
#include <random>

#include "api/handle.h"
#include "fixture.h"

namespace {
std::atomic<size_t> heap_allocations{0};
// The block lock that this thread's calls take, and what was done while it was held.
thread_local const tessalloc::BlockLock* watched_lock = nullptr;
size_t heap_allocations_inside = 0, stacks_read = 0, stacks_read_inside = 0;
}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  ++heap_allocations;
  if (watched_lock && watched_lock->is_held()) ++heap_allocations_inside;
  if (void* memory = std::malloc(size ? size : 1)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace tessalloc {
namespace {

using CachedPath = AllocatorTest;

TEST_F(CachedPath, CallsNeitherTheDriverNorTheHeap) {
  start(kGiB);
  const std::array<tessalloc_stream, 2> streams = {kDefaultStream, new_stream()};
  std::array<void*, 600> blocks = {};
  int failures = 0;
  const auto step = [&] {
    for (size_t i = 0; i < blocks.size(); ++i) {
      const size_t bytes = (size_t{100} << i % 16) + i;
      failures += tessalloc_allocate(allocator, bytes, streams[i / 16 % 2], &blocks[i]);
    }
    for (size_t i = 0; i < blocks.size(); ++i) {
      failures += tessalloc_free(allocator, blocks[i * 7 % blocks.size()]);
    }
  };
  const size_t when_cold = heap_allocations;
  for (int warm_up = 0; warm_up < 5; ++warm_up) step();
  ASSERT_GT(heap_allocations, when_cold);

  const size_t calls = simgpu_calls("cuCtxGetCurrent");  // precedes every other call
  const size_t when_warm = heap_allocations;
  for (int i = 0; i < 10; ++i) step();
  EXPECT_EQ(heap_allocations, when_warm);
  EXPECT_EQ(simgpu_calls("cuCtxGetCurrent"), calls);
  EXPECT_EQ(failures, 0);
}

// Compares the allocations that have been made with those in the trace.
struct TraceWatch {
  std::string path;
  size_t allocations = 0, written_inside = 0;

  size_t allocations_in_file() const {
    const BlockLock* watched = std::exchange(watched_lock, nullptr);
    std::ifstream file(path, std::ios::binary);
    file.seekg(sizeof(TraceHeader));
    size_t count = 0;
    for (uint64_t word = 0; file.read(reinterpret_cast<char*>(&word), sizeof word) && word;)
      count += (word & 15) == Event::kAllocate ? 1 : 0;
    watched_lock = watched;
    return count;
  }
};

TEST_F(CachedPath, ObserversUseNoFramesNoHeapAndNoFileInsideTheBlockLock) {
  start(kGiB, "release_after:off");
  TraceWatch trace{testing::TempDir() + "observers" + std::to_string(std::random_device()())};
  ASSERT_EQ(tessalloc_record(allocator, trace.path.c_str(), 0), TESSALLOC_OK);
  std::array<void*, 40> kept = {};
  const auto leak = [&] {
    for (void*& block : kept) {
      tessalloc_allocate(allocator, 20 * kMiB, kDefaultStream, &block);
      tessalloc_end_step(allocator, 0.01, nullptr);
    }
    tessalloc_situation situation;
    tessalloc_get_situation(allocator, 0, &situation, nullptr, 0);
    EXPECT_EQ(situation.blocks, kept.size());
    tessalloc_set_phase(allocator, "a phase whose name is too long for a string's own storage");
    tessalloc_remark(allocator, 0, "a remark");
    for (void* block : kept) tessalloc_free(allocator, block);
  };
  // The first step's peak stays cached, so the allocator itself has nothing more to do.
  drop(make(kept.size() * 20 * kMiB));

  tessalloc_interpreter python = {};
  python.thread_state = []() -> void* {
    ++stacks_read;
    stacks_read_inside += watched_lock->is_held() ? 1 : 0;
    return nullptr;
  };
  tessalloc_set_interpreter(allocator, &python);
  // This hook runs inside the lock, after the allocation has been noted.
  tessalloc_hooks hooks = {};
  hooks.context = &trace;
  hooks.observe = [](void* context, const tessalloc_change* change) {
    TraceWatch& watch = *static_cast<TraceWatch*>(context);
    if (change->action != TESSALLOC_ALLOCATED) return;
    EXPECT_TRUE(watched_lock->is_held());
    watch.written_inside += watch.allocations_in_file() - watch.allocations++;
  };
  trace.allocations = trace.allocations_in_file();
  tessalloc_set_hooks(allocator, &hooks);

  watched_lock = &allocator->device(0).locks().blocks;
  leak();
  watched_lock = nullptr;
  EXPECT_GE(stacks_read, kept.size());
  EXPECT_EQ(stacks_read_inside, 0U);
  EXPECT_EQ(heap_allocations_inside, 0U);
  EXPECT_EQ(trace.written_inside, 0U);
  EXPECT_EQ(trace.allocations_in_file(), kept.size() + 1);
  std::error_code still_mapped;  // on Windows
  std::filesystem::remove(trace.path, still_mapped);
}

}  // namespace
}  // namespace tessalloc
