// Seeded programs of allocations, frees, recorded uses and flushes. The simulated GPU runs their
// kernels late and out of order, and reports any wrong byte or unordered reuse.
#include <cmath>
#include <random>
#include <string>
#include <thread>

#include "fixture.h"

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
};

std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
  return out << scenario.name;
}

class Program {
 public:
  Program(tessalloc_allocator* allocator, const std::vector<tessalloc_stream>& streams,
          uint64_t seed, bool failures_expected)
      : allocator_(allocator),
        streams_(streams),
        random_(seed),
        failures_expected_(failures_expected) {}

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
      } else if (choice < 996) {
        const tessalloc_stream& stream = streams_[below(streams_.size())];
        simgpu_advance(stream.device, stream.handle, below(40));
      } else {
        accept(tessalloc_empty_cache(allocator_));
      }
    }
    while (!live_.empty()) free_one();
  }

  size_t served() const { return served_; }

 private:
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

  tessalloc_allocator* allocator_;
  const std::vector<tessalloc_stream>& streams_;
  std::mt19937_64 random_;
  bool failures_expected_;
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
                        scenario.failure_rate > 0);
        program.run(kOperations / scenario.threads);
        EXPECT_GT(program.served(), 50U);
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
    run_programs(seed);
    for (int device = 0; device < GetParam().devices; ++device) {
      EXPECT_EQ(stats(device).allocated_bytes[TESSALLOC_ALL].current, 0);
      EXPECT_LE(reserved(device), kCapacity);
      drop(make(kCapacity, {nullptr, device, 1}));  // no page is stuck anywhere
    }
    ASSERT_EQ(tessalloc_empty_cache(allocator), TESSALLOC_OK);
    for (int device = 0; device < GetParam().devices; ++device) {
      EXPECT_EQ(reserved(device), 0U);
      EXPECT_EQ(stats(device).requested_bytes[TESSALLOC_ALL].current, 0);
    }
    EXPECT_EQ(simgpu_reservations(), 0U);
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
      {"Plain", "segments:plain", 1, 4, 1, 0, false},
      {"PlainThreadsAndFailures", "segments:plain", 1, 4, 4, 0.01, false},
  };
}

INSTANTIATE_TEST_SUITE_P(, RandomPrograms, testing::ValuesIn(scenarios()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace tessalloc
