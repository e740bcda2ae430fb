// The core's calls to Windows.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <numeric>

#include "../fixture.h"
#include "insight/trace_writer.h"
#include "os/file.h"
#include "os/host_memory.h"
#include "os/this_process.h"
#include "os/windows/win32.h"
#include "settings/settings.h"

// It needs windows.h first.
#include <psapi.h>

namespace tessalloc {
namespace {

class WindowsFiles : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory(std::filesystem::u8path(folder)); }
  void TearDown() override { std::filesystem::remove_all(std::filesystem::u8path(folder)); }

  const std::string folder = temporary_path("träce 数");
  const std::string path = folder + "\\job.trace";
};

TEST_F(WindowsFiles, ATraceGrowsThroughSeveralMappings) {
  std::vector<uint64_t> written(200000);
  std::iota(written.begin(), written.end(), 1);
  {
    TraceWriter writer(path, 1, kGiB);
    for (const uint64_t number : written) writer.write({Event::kFree, number, 0});
  }
  std::vector<uint64_t> found(written.size());
  std::ifstream(std::filesystem::u8path(path), std::ios::binary)
      .seekg(sizeof(TraceHeader))
      .read(reinterpret_cast<char*>(found.data()), static_cast<std::streamsize>(8 * found.size()));
  for (uint64_t& word : found) word >>= 20;
  EXPECT_TRUE(found == written);
}

TEST_F(WindowsFiles, ALockedFileCanBeReadAndIsPassedOver) {
  const TraceFile first = create_trace_file(path, {});
  EXPECT_FALSE(os::File(path).try_lock());
  EXPECT_THAT(create_trace_file(path, {}).path, testing::EndsWith("job.2.trace"));
}

TEST_F(WindowsFiles, FoldersAndDevicesAreNoTraces) {
  EXPECT_TRUE(os::may_open_for_writing(path));
  EXPECT_FALSE(os::may_open_for_writing(folder));
  EXPECT_FALSE(os::is_special_file(path));
  EXPECT_TRUE(os::is_special_file("NUL"));
  EXPECT_THROW(os::File(folder + "\\missing\\job.trace"), std::system_error);
}

TEST(Windows, AVariableThatAnotherRuntimeSetsIsSeen) {
  SetEnvironmentVariableW(L"TESSALLOC_TEST", L"größe 数");
  EXPECT_STREQ(os::environment_variable("TESSALLOC_TEST"), "größe 数");
  SetEnvironmentVariableW(L"TESSALLOC_TEST", nullptr);
  EXPECT_EQ(os::environment_variable("TESSALLOC_TEST"), nullptr);
}

TEST(Windows, APercentageIsOfTheRam) {
  PERFORMANCE_INFORMATION system = {};
  ASSERT_TRUE(K32GetPerformanceInfo(&system, sizeof system));
  const size_t ram = system.PhysicalTotal * system.PageSize;
  EXPECT_EQ(Settings::load("host_limit:50%").switches.host_limit, ram / 2);
  EXPECT_LT(os::host_memory_to_spare(), ram);
}

using WindowsAllocator = AllocatorTest;

TEST_F(WindowsAllocator, RefusesToShare) {
  start();
  tessalloc_ticket ticket;
  size_t offset = 0;
  EXPECT_EQ(tessalloc_export(allocator, make(kMiB).pointer, &ticket, &offset),
            TESSALLOC_UNSUPPORTED);
  EXPECT_THAT(tessalloc_last_error(), testing::HasSubstr("on Windows"));
}

}  // namespace
}  // namespace tessalloc
