// cuDNN, cuSOLVER and the rest of cuBLAS, as far as Paddle uses them. They compute nothing and ask
// for no workspace.
#include <cstddef>
#include <cstring>

#include "../stubs.h"

namespace {

using Any = void*;

int give_zero(size_t* out) {
  *out = 0;
  return 0;
}

// The first algorithm, successful and with no workspace.
int give_one_result(int* count, void* results) {
  constexpr size_t kResultSize = 48;
  std::memset(results, 0, kResultSize);
  *count = 1;
  return 0;
}

}  // namespace

#define CONVOLUTION(pass)                                                                    \
  int cudnnGetConvolution##pass##Algorithm(Any, Any, Any, Any, Any, int, size_t, int* out) { \
    return *out = 0;                                                                         \
  }                                                                                          \
  int cudnnGetConvolution##pass##Algorithm_v7(Any, Any, Any, Any, Any, int, int* count,      \
                                              void* results) {                               \
    return give_one_result(count, results);                                                  \
  }                                                                                          \
  int cudnnGetConvolution##pass##WorkspaceSize(Any, Any, Any, Any, Any, int, size_t* out) {  \
    return give_zero(out);                                                                   \
  }

extern "C" {

size_t cudnnGetVersion() { return 8600; }

CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any,
                                                             size_t* out) {
  return give_zero(out);
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any, Any,
                                                      Any, size_t* out) {
  return give_zero(out);
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any, int, int, Any, Any, size_t* out) {
  return give_zero(out);
}

GIVES_HANDLE(cusolverDnCreate)
GIVES_HANDLE(cudnnCreate)
GIVES_HANDLE(cudnnCreateActivationDescriptor)
GIVES_HANDLE(cudnnCreateConvolutionDescriptor)
GIVES_HANDLE(cudnnCreateFilterDescriptor)
GIVES_HANDLE(cudnnCreatePoolingDescriptor)
GIVES_HANDLE(cudnnCreateTensorDescriptor)

SUCCEEDS(cublasHgemm)
SUCCEEDS(cublasHgemmStridedBatched)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasSaxpy_v2)
SUCCEEDS(cublasSgemmBatched)
SUCCEEDS(cudnnActivationBackward)
SUCCEEDS(cudnnActivationForward)
SUCCEEDS(cudnnAddTensor)
SUCCEEDS(cudnnBatchNormalizationBackward)
SUCCEEDS(cudnnBatchNormalizationBackwardEx)
SUCCEEDS(cudnnBatchNormalizationForwardInference)
SUCCEEDS(cudnnBatchNormalizationForwardTraining)
SUCCEEDS(cudnnBatchNormalizationForwardTrainingEx)
SUCCEEDS(cudnnConvolutionBackwardData)
SUCCEEDS(cudnnConvolutionBackwardFilter)
SUCCEEDS(cudnnConvolutionForward)
SUCCEEDS(cudnnDeriveBNTensorDescriptor)
SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnDestroyActivationDescriptor)
SUCCEEDS(cudnnDestroyConvolutionDescriptor)
SUCCEEDS(cudnnDestroyFilterDescriptor)
SUCCEEDS(cudnnDestroyPoolingDescriptor)
SUCCEEDS(cudnnDestroyTensorDescriptor)
SUCCEEDS(cudnnPoolingBackward)
SUCCEEDS(cudnnPoolingForward)
SUCCEEDS(cudnnSetActivationDescriptor)
SUCCEEDS(cudnnSetConvolutionGroupCount)
SUCCEEDS(cudnnSetConvolutionMathType)
SUCCEEDS(cudnnSetConvolutionNdDescriptor)
SUCCEEDS(cudnnSetFilterNdDescriptor)
SUCCEEDS(cudnnSetPoolingNdDescriptor)
SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnSetTensor4dDescriptor)
SUCCEEDS(cudnnSetTensorNdDescriptor)
SUCCEEDS(cudnnSetTensorNdDescriptorEx)
SUCCEEDS(cudnnSoftmaxBackward)
SUCCEEDS(cudnnSoftmaxForward)
SUCCEEDS(cusolverDnDestroy)
SUCCEEDS(cusolverDnSetStream)

}  // extern "C"
