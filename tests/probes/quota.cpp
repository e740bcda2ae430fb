// A GPU quota that works as HAMi's does: a preloaded dlsym, without a version, that hands out its
// own driver functions. It reports 10 GiB, and refuses any larger request.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

namespace {

constexpr size_t kQuota = size_t{10} << 30;

void* real_dlsym(void* library, const char* name) {
  static void* const real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  return reinterpret_cast<void* (*)(void*, const char*)>(real)(library, name);
}

CUresult report_quota(size_t* available, size_t* total) {
  *available = *total = kQuota;
  return CUDA_SUCCESS;
}

CUresult allocate_within_quota(CUdeviceptr* out, size_t bytes) {
  if (bytes > kQuota) return CUDA_ERROR_OUT_OF_MEMORY;
  void* real = real_dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2");
  return reinterpret_cast<decltype(&cuMemAlloc)>(real)(out, bytes);
}

}  // namespace

extern "C" void* dlsym(void* library, const char* name) noexcept {
  if (std::strcmp(name, "cuMemGetInfo_v2") == 0) return reinterpret_cast<void*>(&report_quota);
  if (std::strcmp(name, "cuMemAlloc_v2") == 0) {
    return reinterpret_cast<void*>(&allocate_within_quota);
  }
  return real_dlsym(library, name);
}
