// What the runtimes of CUDA 10.2 and 11.8, which Paddle's wheels use, need beyond runtime_api.cpp.
// It is built with the headers of CUDA 12.
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>

#include <cstddef>
#include <cstring>

extern "C" {

int cudaGetDeviceProperties_v2(cudaDeviceProp* out, int device);
int cudaHostAlloc(void** out, size_t size, unsigned flags);
int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, void* stream);
int cudaStreamSynchronize(void* stream);

// CUDA 11's struct is the start of CUDA 12's. CUDA 10.2's lacks the field after the L2 cache's
// size.
int cudaGetDeviceProperties(void* out, int device) {
  cudaDeviceProp properties;
  const int status = cudaGetDeviceProperties_v2(&properties, device);
  size_t common = offsetof(cudaDeviceProp, reservedSharedMemPerBlock) + sizeof(size_t);
  if (dlopen("libcudart.so.10.2", RTLD_LAZY | RTLD_NOLOAD)) {
    properties.persistingL2CacheMaxSize = properties.maxThreadsPerMultiProcessor;
    common = offsetof(cudaDeviceProp, maxThreadsPerMultiProcessor);
  }
  if (status == 0) std::memcpy(out, &properties, common);
  return status;
}

// Later versions have appended to this struct.
int cudaFuncGetAttributes(void* out, const void*) {
  cudaFuncAttributes attributes = {};
  attributes.maxThreadsPerBlock = 1024;
  attributes.ptxVersion = attributes.binaryVersion = 70;
  attributes.numRegs = 32;
  std::memcpy(out, &attributes, offsetof(cudaFuncAttributes, preferredShmemCarveout) + sizeof(int));
  return 0;
}

int cudaGetFuncBySymbol(const void** out, const void* symbol) {
  *out = symbol;
  return 0;
}

const char* cudaGetErrorName(CUresult error) {
  const char* name = nullptr;
  cuGetErrorName(error, &name);
  return name;
}
const char* cudaGetErrorString(CUresult error) { return cudaGetErrorName(error); }

int cudaMallocHost(void** out, size_t size) { return cudaHostAlloc(out, size, 0); }
int cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device, size_t size) {
  const int status = cudaMemcpyPeerAsync(to, to_device, from, from_device, size, nullptr);
  return status != 0 ? status : cudaStreamSynchronize(nullptr);
}

int cudaGraphNodeGetType(CUgraphNode node, CUgraphNodeType* out) {
  return cuGraphNodeGetType(node, out);
}

int cudaGraphGetEdges(void*, void**, void**, size_t* count) {
  *count = 0;
  return 0;
}

// Paddle 2.4 does not load without these.
#define UNSUPPORTED(name) \
  int name() { return cudaErrorNotSupported; }
UNSUPPORTED(cudaGraphExecKernelNodeSetParams)
UNSUPPORTED(cudaGraphKernelNodeGetParams)
UNSUPPORTED(cudaHostGetDevicePointer)
UNSUPPORTED(cudaLaunchHostFunc)
UNSUPPORTED(cudaProfilerInitialize)
UNSUPPORTED(cudaProfilerStart)
UNSUPPORTED(cudaProfilerStop)

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): nvcc's names
void** __cudaRegisterFatBinary() {
  static void* placeholder;
  return &placeholder;
}
char __cudaInitModule() { return 0; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

}  // extern "C"
