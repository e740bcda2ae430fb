// Enough of the driver's modules for Triton's kernels, and so torch.compile, to be launched.
#include "calls.h"

using namespace simgpu;

namespace {

template <class Handle>
CUresult give_handle(Handle* out) {
  static int placeholder;
  *out = reinterpret_cast<Handle>(&placeholder);
  return CUDA_SUCCESS;
}

CUresult launch(CUstream stream) {
  return driver::call_in_context("cuLaunchKernel", [&](Machine& machine, int device) {
    return machine.launch(device, stream);
  });
}

}  // namespace

// NVRTC, which compiles some of PyTorch's kernels at run time, goes on without the private tables.
CUresult cuGetExportTable(const void** out, const CUuuid*) {
  *out = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuModuleLoad(CUmodule* out, const char*) { return give_handle(out); }
CUresult cuModuleLoadData(CUmodule* out, const void*) { return give_handle(out); }
CUresult cuModuleGetFunction(CUfunction* out, CUmodule, const char*) { return give_handle(out); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t* out, CUlimit) {
  *out = 0;
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* out, CUfunction_attribute which, CUfunction) {
  *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
         : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                          : 0;
  return CUDA_SUCCESS;
}

// The launchers check each tensor that they pass, and so its mapping is checked too.
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute which, CUdeviceptr pointer) {
  return driver::call("cuPointerGetAttribute", [&](Machine& machine) {
    if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<int*>(out) =
          machine.memory.owner(pointer) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    } else if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
      *static_cast<CUdeviceptr*>(out) = pointer;
    } else {
      return kNotSupported;
    }
    return machine.memory.owner(pointer) || machine.memory.is_pinned(pointer) ? kOk : kInvalidValue;
  });
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return launch(stream);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return launch(config->hStream);
}
