// Calls of cuBLAS, NVML and the runtime that only have to succeed.
#include <cstring>

#include "stubs.h"

extern "C" {

GIVES_HANDLE(cublasCreate_v2)
GIVES_HANDLE(cublasLtCreate)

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
