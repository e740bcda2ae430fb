// Calls of cuBLAS, NVML and the runtime that only have to succeed. Their further arguments are
// ignored, which the C calling convention allows.
#include <cstring>

#define SUCCEEDS(name) \
  int name() { return 0; }

namespace {

int give_handle(void** out) {
  static int placeholder;
  *out = &placeholder;
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** out) { return give_handle(out); }
int cublasLtCreate(void** out) { return give_handle(out); }

// One algorithm, which needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* results, int* count) {
  constexpr size_t kResultSize = 96;
  std::memset(results, 0, kResultSize);
  *count = 1;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return 0;
}

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasSgemv_v2)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2)

}  // extern "C"
