#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include "api/handle.h"
#include "fixture.h"
#include "os/host_memory.h"
#include "tessalloc/training.h"

namespace tessalloc {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Spill : public AllocatorTest {
 protected:
  void begin(const char* settings = "spill:64MiB,headroom:0") {
    start(64 * kMiB, settings);
    simgpu_hold_work(1);
    allocator->device(0).warnings().set_sink(
        [&](const std::string& text) { warnings.push_back(text); });
  }

  static bool on_host(const Tensor& tensor) {
    return simgpu_is_on_host(tensor.pointer, tensor.bytes);
  }

  void end_step(bool exclusive = true) const {
    size_t spilled = 0;
    finish_all();
    ASSERT_EQ(tessalloc_end_step(allocator, 0, &spilled), TESSALLOC_OK);
    EXPECT_EQ(spilled, simgpu_host_used());
    ASSERT_EQ(tessalloc_return_spilled(allocator, exclusive), TESSALLOC_OK);
  }

  std::vector<std::string> warnings;
};

TEST_F(Spill, TakesOnlyTheShortfallWarnsOnceAndIsCounted) {
  begin();
  const auto survivors = fragment(8, 8 * kMiB);
  drop({make(40 * kMiB), make(100), make(3 * kMiB)});
  EXPECT_EQ(simgpu_host_peak(), 12 * kMiB);
  EXPECT_EQ(stats().spilled_bytes.peak, 12 * kMiB);
  EXPECT_EQ(stats().spills, 3);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("spill to host memory")));
  end_step(false);
  EXPECT_EQ(simgpu_host_used(), 0U);
  drop(survivors);
}

TEST_F(Spill, StopsAtItsBudgetAndKeepsNothingOfARefusedRequest) {
  begin();
  EXPECT_EQ(try_allocate(130 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_THAT(tessalloc_last_error(), HasSubstr("budget of 64.00 MiB is too small"));
  EXPECT_EQ(simgpu_host_used() + reserved(), 0U);
  drop(make(128 * kMiB));
}

TEST_F(Spill, HostPagesWaitWhileTheDeviceHasIdleOnes) {
  begin();
  const Tensor filler = make(64 * kMiB);
  const Tensor survivor = make(3 * kMiB);
  drop({make(20 * kMiB), filler});
  for (const size_t size : {20 * kMiB, kMiB, size_t{512}, 30 * kMiB})
    EXPECT_FALSE(on_host(make(size)));
  drop(survivor);
}

TEST_F(Spill, SurvivorsReturnWithTheirAddressesAndBytes) {
  begin();
  const Tensor filler = make(60 * kMiB);
  const std::vector survivors = {make(9 * kMiB), make(700), make(5 * kMiB, new_stream())};
  end_step();
  EXPECT_TRUE(on_host(survivors[0]));  // there is no room yet
  drop(filler);
  end_step();
  EXPECT_EQ(simgpu_host_used(), 0U);
  EXPECT_GE(stats().returned_bytes, 10 * kMiB);
  drop(make(46 * kMiB));
  drop(survivors);
  drop(make(64 * kMiB));
  EXPECT_EQ(simgpu_host_used(), 0U);
}

TEST_F(Spill, SurvivorsStayUnlessOthersAreShutOutAndWeSaySo) {
  begin();
  const Tensor filler = make(64 * kMiB);
  const Tensor survivor = make(8 * kMiB);
  drop(filler);
  end_step(false);
  tessalloc_pool_retain(allocator, 0, {1, 0}, nullptr);
  tessalloc_pool_open(allocator, {1, 0}, new_stream(0, false));
  end_step(true);
  EXPECT_TRUE(on_host(survivor));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("device is full"), HasSubstr("stay spilled")));
  tessalloc_ticket ticket;
  size_t offset = 0;
  EXPECT_EQ(tessalloc_export(allocator, survivor.pointer, &ticket, &offset), TESSALLOC_UNSUPPORTED);
  drop(survivor);
}

TEST_F(Spill, SurvivorsThatOutliveTheNextStepStayAndAreWarnedOfOnce) {
  begin();
  const Tensor filler = make(64 * kMiB);
  const Tensor survivor = make(8 * kMiB);
  drop(filler);
  for (size_t steps = 1; steps < 6; ++steps) {
    finish_all();
    tessalloc_end_step(allocator, 0, nullptr);
    EXPECT_EQ(warnings.size(), steps < 3 ? 1U : 2U);
  }
  EXPECT_TRUE(on_host(survivor));
  EXPECT_THAT(warnings.back(), HasSubstr("8.00 MiB of tensors stay spilled"));
  drop(survivor);
}

TEST_F(Spill, SurvivorsThatAGraphMayHaveCapturedStay) {
  begin();
  const Tensor filler = make(64 * kMiB);
  const Tensor survivor = make(8 * kMiB);
  drop(filler);
  during_foreign_capture(new_stream(), [] {});
  end_step();
  EXPECT_TRUE(on_host(survivor));
  EXPECT_THAT(warnings.back(), HasSubstr("a CUDA graph may have captured them"));
  drop(survivor);
}

TEST_F(Spill, AnyCallOfAReturnMayFailAndNoByteIsLost) {
  for (size_t skip = 0; !HasFailure(); ++skip) {
    SCOPED_TRACE(skip);
    begin();
    const Tensor filler = make(64 * kMiB);
    const Tensor survivor = make(4 * kMiB);
    drop(filler);
    simgpu_fail(nullptr, skip, 2, CUDA_ERROR_UNKNOWN);
    tessalloc_return_spilled(allocator, 1);
    simgpu_stop_failing();
    survivor.verify(kDefaultStream);
    end_step();
    EXPECT_EQ(simgpu_host_used(), 0U);
    drop(survivor);
    if (simgpu_injected_failures() == 0) break;
  }
}

TEST_F(Spill, APageThatCannotBeMappedAgainIsAnErrorAndKeepsItsBytes) {
  for (const char* call : {"cuMemMap", "cuMemSetAccess"}) {
    for (const bool is_kept : {true, false}) {
      begin();
      const Tensor filler = make(64 * kMiB);
      const Tensor survivor = make(4 * kMiB);
      drop(filler);
      simgpu_fail(call, 1, SIZE_MAX, CUDA_ERROR_UNKNOWN);  // the first is for the copy
      for (int again = 0; again < 2; ++again) {
        EXPECT_EQ(tessalloc_return_spilled(allocator, 1), TESSALLOC_DRIVER_ERROR);
        EXPECT_THAT(tessalloc_last_error(), AllOf(HasSubstr(call), HasSubstr("bytes are kept")));
      }
      simgpu_stop_failing();
      if (is_kept) {
        end_step();
        EXPECT_FALSE(on_host(survivor));
        drop(survivor);
      } else {
        tessalloc_free(allocator, survivor.pointer);
      }
      end_step();
      drop(make(64 * kMiB));
      EXPECT_EQ(simgpu_host_used(), 0U);
    }
  }
}

TEST_F(Spill, IsOffByDefaultAndCannotWorkWithPlainSegments) {
  begin(nullptr);
  EXPECT_EQ(try_allocate(66 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  begin("spill:1GiB,segments:plain");
  EXPECT_EQ(try_allocate(66 * kMiB), TESSALLOC_OUT_OF_MEMORY);
  EXPECT_THAT(tessalloc_last_error(), HasSubstr("plain segments cannot spill"));
}

TEST(HostMemory, TheTightestLimitCountsLessAMargin) {
  SKIP_ON_WINDOWS(kNoProcFiles);
  const std::string root = temporary_path("host");
  const auto write = [&](const std::string& path, const auto& content) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << content << '\n';
  };
  write("/proc/meminfo", "MemTotal:  104857600 kB\nMemFree: 1 kB\nMemAvailable:  52428800 kB");
  EXPECT_EQ(os::host_memory_to_spare(root), 42 * kGiB);

  write("/proc/self/cgroup", "0::/job/task");
  write("/sys/fs/cgroup/job/task/memory.max", "max");
  write("/sys/fs/cgroup/job/memory.max", 10 * kGiB);
  write("/sys/fs/cgroup/job/memory.current", 8 * kGiB);
  write("/sys/fs/cgroup/job/memory.stat",
        "active_file 5\ninactive_file " + std::to_string(2 * kGiB));
  EXPECT_EQ(os::host_memory_to_spare(root), 3 * kGiB);
  EXPECT_THAT(os::host_memory(root).machine,
              testing::FieldsAre(100 * kGiB, 50 * kGiB, 50 * kGiB - kKiB));
  EXPECT_THAT(os::host_memory(root).cgroup,
              testing::FieldsAre(10 * kGiB, 6 * kGiB - 5, 2 * kGiB + 5));

  write("/proc/self/cgroup", "5:cpu:/memory\n4:memory:/docker/1");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", 10 * kGiB);
  write("/sys/fs/cgroup/memory/memory.usage_in_bytes", 10 * kGiB - kMiB);
  EXPECT_EQ(os::host_memory_to_spare(root), 0U);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace tessalloc
