// Seeded programs of allocations, frees, recorded uses, graphs, exports and flushes. The simulated
// GPU runs their kernels late and out of order, and reports any wrong byte or unordered reuse.
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <thread>

#include "api/handle.h"
#include "fixture.h"
#include "mirror.h"
#include "tessalloc/training.h"

namespace tessalloc {
namespace {

constexpr size_t kCapacity = 96 * kMiB;
constexpr size_t kLargestRequest = 40 * kMiB;

struct Scenario {
  std::string name;
  const char* settings;
  int devices;
  int streams_per_device;
  int threads;
  double failure_rate;
  bool mappings_block;
  bool graphs_and_sharing = false;
};

std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
  return out << scenario.name;
}

class Program {
 public:
  Program(tessalloc_allocator* allocator, const std::vector<tessalloc_stream>& streams,
          uint64_t seed, bool failures_expected, bool graphs_and_sharing)
      : allocator_(allocator),
        streams_(streams),
        random_(seed),
        failures_expected_(failures_expected),
        graphs_and_sharing_(graphs_and_sharing) {}

  void run(int operations) {
    for (int i = 0; i < operations; ++i) {
      const size_t choice = below(1000);
      // The live set swells and shrinks, so that the device is full at times and roomy at others.
      if (choice < (i / 150 % 2 ? 300U : 500U)) {
        allocate();
      } else if (choice < 780) {
        free_one();
      } else if (choice < 860) {
        use_on_another_stream();
      } else if (choice < 920 && graphs_and_sharing_) {
        use_a_graph_or_share();
      } else if (choice < 935) {
        end_step();
      } else if (choice < 996) {
        const tessalloc_stream& stream = streams_[below(streams_.size())];
        simgpu_advance(stream.device, stream.handle, below(40));
      } else {
        accept(tessalloc_empty_cache(allocator_));
      }
    }
    while (!graphs_.empty()) destroy_graph();
    while (!live_.empty()) free_one();
  }

  bool alone = false;

  size_t served() const { return served_; }
  size_t replays() const { return replays_; }

 private:
  struct Graph {
    tessalloc_pool pool;
    tessalloc_stream stream;
    CUgraph handle;
  };

  size_t below(size_t bound) { return random_() % bound; }

  void accept(tessalloc_status status) const {
    if (status == TESSALLOC_OK || status == TESSALLOC_OUT_OF_MEMORY) return;
    EXPECT_TRUE(failures_expected_ && status == TESSALLOC_DRIVER_ERROR) << tessalloc_last_error();
  }

  size_t draw_size() {
    if (below(5) == 0) return recent_size_;
    if (below(5) == 0) return recent_size_ = (1 + below(12)) * kMiB;
    const double lowest = below(2) ? 0 : std::log(kMiB);
    std::uniform_real_distribution<double> exponent(lowest, std::log(kLargestRequest));
    return recent_size_ = static_cast<size_t>(std::exp(exponent(random_)));
  }

  void allocate() {
    Tensor tensor{nullptr, draw_size(), streams_[below(streams_.size())], random_()};
    accept(tessalloc_allocate(allocator_, tensor.bytes, tensor.stream, &tensor.pointer));
    if (!tensor.pointer) return;
    EXPECT_EQ(tensor.address() % 512, 0U);
    for (const Tensor& other : live_) {
      EXPECT_TRUE(other.address() + other.bytes <= tensor.address() ||
                  tensor.address() + tensor.bytes <= other.address());
    }
    tensor.fill();
    live_.push_back(tensor);
    ++served_;
  }

  void free_one() {
    if (live_.empty()) return;
    std::swap(live_[below(live_.size())], live_.back());
    live_.back().verify(live_.back().stream);
    EXPECT_EQ(tessalloc_free(allocator_, live_.back().pointer), TESSALLOC_OK);
    live_.pop_back();
  }

  void use_on_another_stream() {
    if (live_.empty()) return;
    const Tensor& tensor = live_[below(live_.size())];
    const tessalloc_stream reader = streams_[below(streams_.size())];
    finish(tensor.stream);  // the reader must see the fill
    EXPECT_EQ(tessalloc_record_stream(allocator_, tensor.pointer, reader), TESSALLOC_OK);
    tensor.verify(reader);
  }

  void end_step() {
    accept(tessalloc_end_step(allocator_, 0, nullptr));
    accept(tessalloc_return_spilled(allocator_, alone));
    if (below(8) == 0) accept(tessalloc_end_epoch(allocator_));
  }

  void use_a_graph_or_share() {
    const size_t choice = below(10);
    if (choice < 2 && graphs_.size() < 3) return capture_graph();
    if (choice < 4) {
      const size_t failures = simgpu_injected_failures();
      share();
      // An import that could not be unmapped goes at the next flush, and must before its block.
      if (simgpu_injected_failures() > failures)
        without_failures(0, [&] { tessalloc_empty_cache(allocator_); });
      return;
    }
    if (graphs_.empty()) return;
    if (choice < 6) return destroy_graph();
    const Graph& graph = graphs_[below(graphs_.size())];
    without_failures(graph.stream.device, [&] {
      cuGraphLaunch(reinterpret_cast<CUgraphExec>(graph.handle), handle_of(graph.stream));
    });
    ++replays_;
  }

  // Its temporaries are written and read back whenever it is replayed, on a stream of its own.
  // Eager requests go on during the capture.
  void capture_graph() {
    const int device = streams_[below(streams_.size())].device;
    Graph graph{{random_(), 0}, {}, nullptr};
    tessalloc_stream capturing;
    without_failures(device, [&] {
      graph.stream = new_stream(device);
      capturing = new_stream(device);
    });
    const tessalloc_status status = tessalloc_pool_retain(allocator_, device, graph.pool, nullptr);
    if (status != TESSALLOC_OK) return accept(status);
    ASSERT_EQ(tessalloc_pool_open(allocator_, graph.pool, capturing), TESSALLOC_OK);
    without_failures(
        device, [&] { cuStreamBeginCapture(handle_of(capturing), CU_STREAM_CAPTURE_MODE_GLOBAL); });
    std::vector<Tensor> temporaries;
    for (size_t i = 1 + below(8); i > 0 || !temporaries.empty(); i -= i > 0) {
      Tensor tensor{nullptr, draw_size() / 4 + 1, capturing, random_()};
      if (i > 0) {
        accept(tessalloc_pool_allocate(allocator_, graph.pool, tensor.bytes, capturing, nullptr,
                                       &tensor.pointer));
      }
      if (tensor.pointer) temporaries.emplace_back(tensor).fill();
      below(2) ? allocate() : free_one();
      if (temporaries.empty() || below(2)) continue;
      temporaries.front().verify(capturing);
      EXPECT_EQ(tessalloc_free(allocator_, temporaries.front().pointer), TESSALLOC_OK);
      temporaries.erase(temporaries.begin());
    }
    without_failures(device, [&] {
      EXPECT_EQ(cuStreamEndCapture(handle_of(capturing), &graph.handle), CUDA_SUCCESS);
    });
    EXPECT_EQ(tessalloc_pool_close(allocator_, device, graph.pool), TESSALLOC_OK);
    graphs_.push_back(graph);
  }

  // Its last replay may still be pending.
  void destroy_graph() {
    EXPECT_EQ(tessalloc_pool_release(allocator_, graphs_.back().stream.device, graphs_.back().pool),
              TESSALLOC_OK);
    graphs_.pop_back();
  }

  // The import stays open while other requests come and go.
  void share() {
    if (live_.empty()) return;
    std::swap(live_[below(live_.size())], live_.back());
    const Tensor tensor = live_.back();
    tessalloc_ticket ticket;
    size_t offset = 0;
    char* base = nullptr;
    ASSERT_EQ(tessalloc_export(allocator_, tensor.pointer, &ticket, &offset), TESSALLOC_OK);
    if (tessalloc_import(allocator_, tensor.stream.device, &ticket,
                         reinterpret_cast<void**>(&base))) {
      EXPECT_TRUE(failures_expected_) << tessalloc_last_error();
      return;
    }
    for (int i = 0; i < 4; ++i) allocate();
    finish(tensor.stream);
    EXPECT_EQ(std::memcmp(base + offset, tensor.pointer, std::min<size_t>(tensor.bytes, 64)), 0);
    accept(tessalloc_close_import(allocator_, tensor.stream.device, base));
  }

  template <class Action>
  void without_failures(int device, Action&& action) {
    simgpu_spare_this_thread(1);
    in_context(device, action);
    simgpu_spare_this_thread(0);
  }

  tessalloc_allocator* allocator_;
  const std::vector<tessalloc_stream>& streams_;
  std::mt19937_64 random_;
  bool failures_expected_;
  bool graphs_and_sharing_;
  std::vector<Graph> graphs_;
  size_t replays_ = 0;
  std::vector<Tensor> live_;
  size_t recent_size_ = 1;
  size_t served_ = 0;
};

class RandomPrograms : public AllocatorTest, public testing::WithParamInterface<Scenario> {
 protected:
  std::vector<tessalloc_stream> open_devices() const {
    std::vector<tessalloc_stream> streams;
    for (int device = 0; device < GetParam().devices; ++device) {
      streams.push_back({nullptr, device, 1});
      // The third of a device is one that the allocator must assume destroyed.
      for (int i = 1; i < GetParam().streams_per_device; ++i) {
        streams.push_back(new_stream(device, i != 2));
      }
      for (int peer = 0; peer < GetParam().devices; ++peer) {
        EXPECT_EQ(tessalloc_allow_peer(allocator, device, peer), TESSALLOC_OK);
      }
    }
    return streams;
  }

  void run_programs(uint64_t seed) {
    const Scenario& scenario = GetParam();
    constexpr int kOperations = 2400;
    const std::vector<tessalloc_stream> streams = open_devices();
    simgpu_hold_work(1);
    simgpu_block_mappings(scenario.mappings_block ? 1 : 0);
    simgpu_fail_randomly(seed, scenario.failure_rate);
    std::vector<std::thread> threads;
    threads.reserve(static_cast<size_t>(scenario.threads));
    for (int i = 0; i < scenario.threads; ++i) {
      threads.emplace_back([&, i] {
        Program program(allocator, streams, seed * 16 + static_cast<uint64_t>(i),
                        scenario.failure_rate > 0, scenario.graphs_and_sharing);
        program.alone = scenario.threads == 1;
        program.run(kOperations / scenario.threads);
        EXPECT_GT(program.served(), 50U);
        EXPECT_EQ(program.replays() > 0, scenario.graphs_and_sharing);
      });
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(simgpu_injected_failures() > 0, scenario.failure_rate > 0);
    simgpu_stop_failing();
  }
};

TEST_P(RandomPrograms, KeepEveryByteAndLoseNoMemory) {
  // --gtest_shuffle --gtest_repeat=N tries other seeds.
  const int shuffle = GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
  const uint64_t first_seed = 100 * static_cast<uint64_t>(shuffle);
  for (uint64_t seed = first_seed; seed < first_seed + 5 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    start(kCapacity, GetParam().settings, GetParam().devices);
    for (int device = 0; device < GetParam().devices; ++device) {
      allocator->device(device).warning_sink = [](const std::string&) {};
    }
    Mirror mirror(allocator);
    run_programs(seed);
    for (int device = 0; device < GetParam().devices; ++device) mirror.check(device);
    for (int device = 0; device < GetParam().devices; ++device) {
      EXPECT_EQ(stats(device).allocated_bytes[TESSALLOC_ALL].current, 0);
      EXPECT_LE(reserved(device), kCapacity);
      EXPECT_EQ(stats(device).spills > 0, GetParam().name.rfind("Spill", 0) == 0);
      drop(make(kCapacity, {nullptr, device, 1}));  // no page is stuck anywhere
    }
    ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
    for (int device = 0; device < GetParam().devices; ++device) {
      EXPECT_EQ(reserved(device), 0U);
      EXPECT_EQ(stats(device).requested_bytes[TESSALLOC_ALL].current, 0);
    }
    EXPECT_EQ(simgpu_reservations() + simgpu_host_used(), 0U);
  }
}

std::vector<Scenario> scenarios() {
  return {
      {"OneStream", nullptr, 1, 1, 1, 0, false},
      {"Streams", nullptr, 1, 4, 1, 0, false},
      {"LargePages", "page_size:6MiB", 1, 2, 1, 0, false},
      {"NoSlack", "slack:0", 1, 2, 1, 0, false},
      {"BlockingMappings", nullptr, 1, 4, 2, 0, true},
      {"Threads", nullptr, 1, 4, 4, 0, false},
      {"Devices", nullptr, 3, 3, 3, 0, false},
      {"Failures", nullptr, 1, 4, 1, 0.01, false},
      {"ManyFailures", nullptr, 1, 2, 1, 0.05, false},
      {"Everything", nullptr, 2, 4, 4, 0.005, false},
      {"Graphs", nullptr, 1, 2, 1, 0, false, true},
      {"GraphsAndHeadroom", "headroom:12MiB", 1, 4, 1, 0, true, true},
      {"GraphsAndFailures", nullptr, 2, 2, 1, 0.004, false, true},
      {"HeadroomAndThreads", "headroom:12MiB", 1, 4, 4, 0.005, false},
      {"Spill", "spill:64MiB", 1, 4, 1, 0, false},
      {"SpillAndFailures", "spill:40MiB,page_size:4MiB", 2, 2, 1, 0.005, false},
      {"SpillAndThreads", "spill:64MiB", 1, 4, 4, 0.005, true},
      {"Plain", "segments:plain", 1, 4, 1, 0, false},
      {"PlainThreadsAndFailures", "segments:plain", 1, 4, 4, 0.01, false},
  };
}

INSTANTIATE_TEST_SUITE_P(, RandomPrograms, testing::ValuesIn(scenarios()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace tessalloc
