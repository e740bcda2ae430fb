// Usage: latency PEER [PROGRAM ...]. The time of a cached allocation and its free through c10.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <random>
#include <thread>

#include "peer.h"
#include "program.h"
#include "tessalloc/training.h"
#include "torch_allocator.h"

namespace {

using Clock = std::chrono::steady_clock;
using tessalloc::torch_ext::TorchAllocator;

constexpr int64_t kMixedSizes = 0;
constexpr std::chrono::seconds kLongestPopulating{5};

bench::Peer* peer = nullptr;
auto& population = *new std::vector<c10::DataPtr>;

// Live blocks with a free one after every other, so that the free lists are long too. It takes far
// longer than a measurement, so the population only grows.
bool populate(size_t live) {
  const auto deadline = Clock::now() + kLongestPopulating;
  std::vector<c10::DataPtr> gaps;
  bench::use_stream(0);
  for (size_t i = 0; population.size() < live && Clock::now() < deadline; ++i) {
    (i % 3 ? population : gaps).push_back(peer->allocate(512 * (1 + i % 4)));
  }
  for (; !gaps.empty() && Clock::now() < deadline; gaps.pop_back()) gaps.back().clear();
  for (c10::DataPtr& gap : gaps) gap.release_context();
  return population.size() >= live && gaps.empty();
}

// One size, or each turn replaces a random one of 64 blocks with one of 256 B to 64 MiB.
class Requests {
 public:
  Requests(size_t bytes, size_t streams, unsigned seed) : held_(bytes == kMixedSizes ? 64 : 1) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> exponent(8, 26);
    for (Turn& turn : turns_) {
      const size_t size = bytes ? bytes : static_cast<size_t>(std::exp2(exponent(random)));
      turn = {random() % held_.size(), size, random() % streams};
    }
    for (size_t warm_up = 0; warm_up < 4 * turns_.size(); ++warm_up) next();
  }

  void next() {
    const Turn& turn = turns_[taken_++ % turns_.size()];
    held_[turn.slot].clear();
    bench::use_stream(turn.stream);
    held_[turn.slot] = peer->allocate(turn.bytes);
  }

 private:
  struct Turn {
    size_t slot, bytes, stream;
  };
  std::array<Turn, 1024> turns_ = {};
  std::vector<c10::DataPtr> held_;
  size_t taken_ = 0;
};

// Apart from the mean, since reading the clock costs a fifth of the fastest pair.
void add_tails(benchmark::State& state, Requests& requests) {
  std::vector<double> times(std::clamp<size_t>(state.iterations(), 1000, 20000));
  for (double& time : times) {
    const auto start = Clock::now();
    requests.next();
    time = std::chrono::duration<double, std::nano>(Clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  state.counters["p99"] = {times[times.size() * 99 / 100], benchmark::Counter::kAvgThreads};
  state.counters["p99.9"] = {times[times.size() * 999 / 1000], benchmark::Counter::kAvgThreads};
}

void time_pairs(benchmark::State& state) {
  static bool is_populated = true;
  const auto live = static_cast<size_t>(state.range(2));
  if (state.threads() == 1 && is_populated) is_populated = populate(live);
  if (!is_populated) return state.SkipWithError("too slow to populate");
  Requests requests(static_cast<size_t>(state.range(0)), static_cast<size_t>(state.range(1)),
                    static_cast<unsigned>(state.thread_index()));
  for ([[maybe_unused]] auto iteration : state) requests.next();
  add_tails(state, requests);
}

// Only its requests are made, since anything else would be timed with them.
void time_trace(benchmark::State& state, const char* path) {
  using bench::Kind;
  const std::vector<bench::Instruction> program = bench::load(path);
  std::vector<c10::DataPtr> tensors;
  size_t requests = 0;
  for (const auto& [kind, slot, bytes] : program) {
    if (kind != Kind::kAllocate) continue;
    ++requests;
    tensors.resize(std::max<size_t>(tensors.size(), slot + 1));
  }
  const auto replay = [&] {
    bench::use_stream(0);
    for (const auto& [kind, first, second] : program) {
      if (kind == Kind::kAllocate) tensors[first] = peer->allocate(second);
      if (kind == Kind::kFree) tensors[first].clear();
      if (kind == Kind::kUseStream) bench::use_stream(first);
    }
    for (c10::DataPtr& tensor : tensors) tensor.clear();
  };
  for (int warm_up = 0; warm_up < 2; ++warm_up) replay();
  for ([[maybe_unused]] auto iteration : state) replay();
  state.counters["requests"] = static_cast<double>(requests);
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
      const auto start = Clock::now();
      for (size_t i = 0; i < 4096; ++i) TorchAllocator::instance().allocate(size_t{512} << i % 16);
      times[which] += Clock::now() - start;
    }
  }
  tessalloc::torch_ext::core = usual;
  state.counters["ratio"] = times[1] / times[0];
}

// Each leaves one figure of the plain case: mixed sizes, one stream, one thread, 1,000 live blocks.
void add_pairs() {
  const auto add = [](int64_t bytes, int64_t streams, int64_t live, int threads) {
    benchmark::RegisterBenchmark("pair", time_pairs)
        ->ArgNames({"bytes", "streams", "live"})
        ->Args({bytes, streams, live})
        ->Threads(threads)
        ->UseRealTime();
  };
  for (const int64_t bytes : {512, 16 << 10, 512 << 10, 4 << 20, 256 << 20}) add(bytes, 1, 1000, 1);
  for (const int threads : {1, 2, 4, 16}) add(kMixedSizes, 1, 1000, threads);
  for (const int64_t streams : {4, 64}) add(kMixedSizes, streams, 1000, 1);
  for (const int64_t live : {10000, 100000, 1000000}) add(kMixedSizes, 1, live, 1);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): a failure ends the benchmark
int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (argc < 2) return 2;
  // A training process has threads. Until it does, glibc's mutexes skip their atomic operations.
  std::thread([] {}).join();
  peer = bench::open_peer(argv[1], 0).release();
  for (int i = 2; i < argc; ++i) {
    benchmark::RegisterBenchmark("trace", time_trace, argv[i])->Iterations(5)->UseRealTime();
  }
  if (argc == 2 && tessalloc::torch_ext::core) {
    benchmark::RegisterBenchmark("recording", compare_recording);
  }
  if (argc == 2) add_pairs();
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
