// The other suites prove nothing unless the simulated GPU reports each of these mistakes.
#include "fixture.h"

namespace tessalloc {
namespace {

using testing::HasSubstr;

constexpr size_t kPage = 2 * kMiB;

// One page, mapped at two addresses.
class SimulatedGpu : public testing::Test {
 protected:
  void SetUp() override {
    simgpu_reset(1, 2 * kPage, 1);
    simgpu_hold_work(1);
    side = new_stream();
    CUcontext context = nullptr;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    ASSERT_EQ(cuMemAddressReserve(&base, 3 * kPage, 0, 0, 0), CUDA_SUCCESS);
    ASSERT_EQ(cuMemCreate(&page, kPage, &properties, 0), CUDA_SUCCESS);
    ASSERT_EQ(cuMemMap(base, kPage, 0, page, 0), CUDA_SUCCESS);
    ASSERT_EQ(cuMemMap(base + kPage, kPage, 0, page, 0), CUDA_SUCCESS);
    ASSERT_EQ(open(base, 2 * kPage), CUDA_SUCCESS);
  }

  CUresult open(CUdeviceptr at, size_t size) const {
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuMemSetAccess(at, size, &access, 1);
  }

  Tensor at(size_t index, tessalloc_stream stream = kDefaultStream) const {
    return {reinterpret_cast<void*>(base + index * kPage), kPage, stream, index};
  }

  CUmemAllocationProp properties{};
  CUdeviceptr base = 0;
  CUmemGenericAllocationHandle page = 0;
  tessalloc_stream side{};
};

TEST_F(SimulatedGpu, ReportsUnorderedReuseThroughAnAlias) {
  at(0).fill();
  at(1, side).fill();
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("reused under another stream"));
}

TEST_F(SimulatedGpu, AcceptsReuseBehindAnEvent) {
  at(0).fill();
  CUevent event = nullptr;
  cuEventCreate(&event, 0);
  cuEventRecord(event, nullptr);
  cuStreamWaitEvent(handle_of(side), event, 0);
  at(1, side).fill();
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  finish(side);
  EXPECT_EQ(cuEventQuery(event), CUDA_SUCCESS);
  EXPECT_STREQ(simgpu_take_violations(), "");
}

TEST_F(SimulatedGpu, ReportsTwoTensorsOnOnePage) {
  at(0).fill();
  at(1).fill();
  at(0).verify(kDefaultStream);
  finish(kDefaultStream);
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("wrong byte"));
}

TEST_F(SimulatedGpu, UnmappingBlocksYetIsNoBarrier) {
  simgpu_block_mappings(1);
  at(0).fill();
  cuMemUnmap(base + kPage, kPage);
  EXPECT_EQ(cuStreamQuery(nullptr), CUDA_SUCCESS);
  EXPECT_EQ(simgpu_host_waits(), 1U);
  EXPECT_STREQ(simgpu_take_violations(), "");
  at(0).fill();
  cuMemUnmap(base, kPage);
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("from under pending work"));
}

TEST_F(SimulatedGpu, AMappingStartsClosed) {
  cuMemMap(base + 2 * kPage, kPage, 0, page, 0);
  at(2).fill();
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("not open"));
}

TEST_F(SimulatedGpu, APageLivesUntilItsLastMappingGoes) {
  cuMemRelease(page);
  cuMemUnmap(base, kPage);
  EXPECT_EQ(simgpu_used(0), kPage);
  cuMemUnmap(base + kPage, kPage);
  EXPECT_EQ(simgpu_used(0), 0U);
}

TEST_F(SimulatedGpu, EnforcesTheRulesForMappings) {
  EXPECT_NE(cuMemMap(base, kPage, 0, page, 0), CUDA_SUCCESS);
  EXPECT_NE(cuMemMap(base + 3 * kPage, kPage, 0, page, 0), CUDA_SUCCESS);
  EXPECT_NE(cuMemUnmap(base, kPage / 2), CUDA_SUCCESS);
  EXPECT_NE(open(base, 3 * kPage), CUDA_SUCCESS);
  EXPECT_NE(cuMemAddressFree(base, 3 * kPage), CUDA_SUCCESS);
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("cuMemAddressFree broke"));
  EXPECT_EQ(cuMemCreate(&page, 2 * kPage, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(SimulatedGpu, ReportsMisuseOfStreamsAndContexts) {
  cuStreamBeginCapture(handle_of(side), CU_STREAM_CAPTURE_MODE_GLOBAL);
  cuStreamQuery(handle_of(side));
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("during capture"));
  cuStreamDestroy(handle_of(side));
  cuStreamQuery(handle_of(side));
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("destroyed"));
  cuCtxSetCurrent(nullptr);
  EXPECT_EQ(cuStreamQuery(nullptr), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_THAT(simgpu_take_violations(), HasSubstr("without a context"));
}

}  // namespace
}  // namespace tessalloc
