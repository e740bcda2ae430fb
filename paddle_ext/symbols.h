// The functions of Paddle that are replaced or called, as the linker names them.
// tests/paddle checks them against the wheels, and against the headers of Paddle 3.
#pragma once

#define ALLOCATION "_ZN6paddle6memory10allocation"
#define STRING "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"

#define NEW_AUTO_GROWTH_2 \
  ALLOCATION "26AutoGrowthBestFitAllocatorC1ERKSt10shared_ptrINS1_9AllocatorEEmmb"
#define NEW_AUTO_GROWTH_3 \
  ALLOCATION "26AutoGrowthBestFitAllocatorC1ESt10shared_ptrINS1_9AllocatorEEmmbi"
#define PREALLOCATE_3 ALLOCATION "26AutoGrowthBestFitAllocator8PreAllocEv"
#define NEW_STREAM_SAFE \
  ALLOCATION            \
  "23StreamSafeCUDAAllocatorC1ESt10shared_ptrINS1_9AllocatorEEN3phi8GPUPlaceEP11CUstream_stb"
#define STREAM_SAFE_ALLOCATE ALLOCATION "23StreamSafeCUDAAllocator12AllocateImplEm"
#define STREAM_SAFE_RELEASE ALLOCATION "23StreamSafeCUDAAllocator11ReleaseImplERKN3phi5PlaceE"
#define STREAM_SAFE_STREAM \
  "_ZNK6paddle6memory10allocation23StreamSafeCUDAAllocator16GetDefaultStreamEv"
#define UNCACHED_ALLOCATE ALLOCATION "13CUDAAllocator12AllocateImplEm"
#define GPU_MALLOC "_ZN6paddle8platform17RecordedGpuMallocEPPvmib"
#define GPU_FREE "_ZN6paddle8platform15RecordedGpuFreeEPvmi"
#define GPU_LIMIT "_ZN6paddle8platform20RecordedGpuLimitSizeEi"

#define SET_DEFAULT_STREAM \
  ALLOCATION "15AllocatorFacade16SetDefaultStreamERKN3phi8GPUPlaceEP11CUstream_st"
#define SET_CONTEXT_STREAM "_ZN3phi10GPUContext13SetCUDAStreamEPNS_10CUDAStreamEb"
#define CONTEXT_STREAM "_ZNK3phi10GPUContext6streamEv"

#define BEGIN_CAPTURE_2_4                                                   \
  "_ZN6paddle8platform9CUDAGraph12BeginCaptureEN3phi8GPUPlaceEP11CUstream_" \
  "st21cudaStreamCaptureMode"
#define BEGIN_CAPTURE                                                      \
  "_ZN3phi8backends3gpu9CUDAGraph12BeginCaptureENS_8GPUPlaceEP11CUstream_" \
  "st21cudaStreamCaptureMode"
// With a further bool, for graphs whose inputs can be replaced.
#define BEGIN_REPLACEABLE_CAPTURE BEGIN_CAPTURE "b"
#define END_CAPTURE_2_4 "_ZN6paddle8platform9CUDAGraph10EndCaptureEv"
#define END_CAPTURE "_ZN3phi8backends3gpu9CUDAGraph10EndCaptureEv"
#define PREPARE_GRAPH_POOL ALLOCATION "15AllocatorFacade29PrepareMemoryPoolForCUDAGraphEl"
#define REMOVE_GRAPH_POOL ALLOCATION "15AllocatorFacade27RemoveMemoryPoolOfCUDAGraphEl"

#define STAT_CURRENT "_ZN6paddle6memory28DeviceMemoryStatCurrentValueE" STRING "i"
#define STAT_PEAK "_ZN6paddle6memory25DeviceMemoryStatPeakValueE" STRING "i"
#define STAT_RESET_PEAK_3 "_ZN6paddle6memory30DeviceMemoryStatResetPeakValueE" STRING "i"

#define THROW_TO_PYTHON \
  "_ZN6paddle6pybind22ThrowExceptionToPythonENSt15__exception_ptr13exception_ptrE"
