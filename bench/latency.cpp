// The time of a cached allocation and its free through c10::Allocator, for each allocator in turn.
#include <benchmark/benchmark.h>
#include <c10/cuda/CUDACachingAllocator.h>

#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
#include <c10/cuda/PeerToPeerAccess.h>
#endif
#include <unistd.h>

#include <array>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "tessalloc/training.h"
#include "torch_allocator.h"

namespace {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;
using tessalloc::torch_ext::TorchAllocator;

constexpr int64_t kMixedSizes = 0;

// Live blocks with a free one after every other, so that the free lists are long too.
std::vector<c10::DataPtr> populate(c10::Allocator& allocator, size_t live) {
  std::vector<c10::DataPtr> blocks;
  blocks.reserve(live * 3 / 2);
  for (size_t i = 0; i < live * 3 / 2; ++i) blocks.push_back(allocator.allocate(512 * (1 + i % 4)));
  for (size_t i = 0; i < blocks.size(); i += 3) blocks[i].clear();
  return blocks;
}

void repeat_one_size(benchmark::State& state, c10::Allocator& allocator, size_t bytes) {
  allocator.allocate(bytes);
  for ([[maybe_unused]] auto iteration : state) {
    const c10::DataPtr block = allocator.allocate(bytes);
    benchmark::DoNotOptimize(block.get());
  }
}

// Replaces a random one of 64 blocks with one of 256 B to 64 MiB.
void churn_mixed_sizes(benchmark::State& state, c10::Allocator& allocator) {
  constexpr size_t kSteps = 4096;
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same for every allocator
  std::uniform_real_distribution<double> exponent(8, 26);
  std::vector<c10::DataPtr> held(64);
  std::vector<std::pair<size_t, size_t>> steps(kSteps);
  for (auto& [slot, bytes] : steps) {
    slot = random() % held.size();
    bytes = static_cast<size_t>(std::exp2(exponent(random)));
  }
  size_t next = 0;
  const auto step = [&] {
    const auto [slot, bytes] = steps[next++ % kSteps];
    held[slot].clear();
    held[slot] = allocator.allocate(bytes);
  };
  for (size_t warm_up = 0; warm_up < 8 * kSteps; ++warm_up) step();
  for ([[maybe_unused]] auto iteration : state) step();
}

void add_peer(const std::string& name, CUDAAllocator* allocator, bool expandable, int64_t live) {
  const auto measure = [=](benchmark::State& state) {
    // Populating takes far longer than a measurement, so it is kept from one to the next.
    static auto& population = *new std::vector<c10::DataPtr>;
    static std::pair<std::string, int64_t> populated;
    static CUDAAllocator* previous = nullptr;
    if (populated != std::pair(name, live)) {
      population.clear();
      if (previous) previous->emptyCache();
      c10::CachingAllocator::setAllocatorSettings(expandable ? "expandable_segments:True"
                                                             : "expandable_segments:False");
      population = populate(*allocator, static_cast<size_t>(live));
      populated = {name, live};
      previous = allocator;
    }
    const int64_t bytes = state.range(0);
    if (bytes == kMixedSizes) return churn_mixed_sizes(state, *allocator);
    repeat_one_size(state, *allocator, static_cast<size_t>(bytes));
  };
  benchmark::RegisterBenchmark(name.c_str(), measure)
      ->ArgNames({"bytes", "live"})
      ->ArgsProduct({{512, 16 << 10, 512 << 10, 4 << 20, 256 << 20, kMixedSizes}, {live}});
}

// Turns between two cores, one of which records, so that the machine's noise hits both alike.
void compare_recording(benchmark::State& state) {
  static const auto cores = [] {
    const auto path =
        std::filesystem::temp_directory_path() / ("latency" + std::to_string(getpid()));
    std::array<tessalloc_allocator*, 2> made = {};
    for (auto& core : made) tessalloc_create(nullptr, &core);
    tessalloc_record(made[1], path.c_str(), 0);
    void* first = nullptr;
    tessalloc_allocate(made[1], 1, {nullptr, 0, 1}, &first);
    std::filesystem::remove(path);
    return made;
  }();
  tessalloc_allocator* const usual = tessalloc::torch_ext::core;
  std::array<std::chrono::duration<double>, 2> times = {};
  for ([[maybe_unused]] auto iteration : state) {
    for (size_t which = 0; which < cores.size(); ++which) {
      tessalloc::torch_ext::core = cores[which];
      const auto start = std::chrono::steady_clock::now();
      for (size_t i = 0; i < 4096; ++i) TorchAllocator::instance().allocate(size_t{512} << i % 16);
      times[which] += std::chrono::steady_clock::now() - start;
    }
  }
  tessalloc::torch_ext::core = usual;
  state.counters["ratio"] = times[1] / times[0];
}
BENCHMARK(compare_recording)->Name("recording");

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  // A training process has threads. Until it does, glibc's mutexes skip their atomic operations.
  std::thread([] {}).join();

  CUDAAllocator* stock = c10::cuda::CUDACachingAllocator::get();
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
  c10::cuda::detail::init_p2p_access_cache(
      c10::cuda::device_count());  // expandable_segments asks it
#endif
  tessalloc_allocator* core = nullptr;
  if (tessalloc_create(nullptr, &core) != TESSALLOC_OK) return 1;
  TorchAllocator::instance().set_core(core);
  CUDAAllocator* ours = &TorchAllocator::instance();
  for (CUDAAllocator* allocator : {stock, ours}) allocator->init(c10::cuda::device_count());

  for (const int64_t live : {1000, 1000000}) {
    add_peer("default", stock, false, live);
    add_peer("expandable_segments", stock, true, live);
    add_peer("Tessalloc", ours, false, live);
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
