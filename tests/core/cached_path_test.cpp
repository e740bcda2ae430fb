// A binary of its own, since it replaces operator new.
#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

#include "fixture.h"

namespace {
std::atomic<size_t> heap_allocations{0};
}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  ++heap_allocations;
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

}  // namespace
}  // namespace tessalloc
