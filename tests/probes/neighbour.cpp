// A library that takes device memory for itself, in each of the ways that real ones do. Each
// function gives the memory straight back, and returns CUDA's error.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>

namespace {

template <class Function>
Function* from_driver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto look_up =
      reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(driver, "cuGetProcAddress_v2"));
  void* found = nullptr;
  look_up(name, &found, CUDA_VERSION, 0, nullptr);
  return reinterpret_cast<Function*>(found);
}

}  // namespace

extern "C" {

// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
[[gnu::visibility("hidden")]] extern char __bss_start[], _end[];

int by_runtime(size_t bytes) {
  void* pointer = nullptr;
  const cudaError_t error = cudaMalloc(&pointer, bytes);
  const cudaError_t remembered = cudaGetLastError();
  cudaFree(pointer);
  return error != cudaSuccess ? error : remembered;
}

// What a runtime does, static or not.
int by_driver(size_t bytes) {
  CUdeviceptr pointer = 0;
  const CUresult error = from_driver<decltype(cuMemAlloc)>("cuMemAlloc")(&pointer, bytes);
  if (error == CUDA_SUCCESS) from_driver<decltype(cuMemFree)>("cuMemFree")(pointer);
  return error;
}

int by_handle(size_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemGenericAllocationHandle handle = 0;
  const CUresult error =
      from_driver<decltype(cuMemCreate)>("cuMemCreate")(&handle, bytes, &properties, 0);
  if (error == CUDA_SUCCESS) from_driver<decltype(cuMemRelease)>("cuMemRelease")(handle);
  return error;
}

// NVIDIA's runtime cannot start on the simulated GPU, but it does fill its table of the driver's
// functions first. This says whether that table, if it is in this library, holds `function`.
int runtime_holds(void* function) {
  static_cast<void>(cudaFree(nullptr));
  auto* const first = reinterpret_cast<void**>(reinterpret_cast<uintptr_t>(__bss_start) / 8 * 8);
  return std::count(first, first + (_end - __bss_start) / 8, function) > 0;
}

// The result must not be returned by a tail call, or the caller would count as the asker.
int finds_itself_by_default() { return dlsym(RTLD_DEFAULT, "by_handle") != nullptr; }

// A capture on a stream of the library's own.
cudaStream_t begin_capture() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
  return stream;
}
int end_capture(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  return cudaStreamEndCapture(stream, &graph);
}

// For a MemPool.
void* pool_allocate(size_t bytes, int, void*) {
  void* pointer = nullptr;
  return cudaMalloc(&pointer, bytes) == cudaSuccess ? pointer : nullptr;
}
void pool_free(void* pointer, size_t, int, void*) { cudaFree(pointer); }

}  // extern "C"
