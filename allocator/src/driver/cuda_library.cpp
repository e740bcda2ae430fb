#include "driver/cuda_library.h"

#include "os/library.h"

namespace tessalloc::cuda {

void* find_function(const char* name) {
  static void* const library = [] {
    if (void* opened = os::open_library("libcuda.so.1")) return opened;
    throw Error(TESSALLOC_DRIVER_ERROR,
                std::string("cannot load the NVIDIA driver: ") + os::last_loader_error());
  }();
  return os::find_symbol(library, name);
}

void throw_failure(const char* call, Result result) {
  const char* name = nullptr;
  error_name.unchecked(result, &name);
  const std::string message = std::string(call) + " failed with " +
                              (name ? name : "an unknown error") + " (" + std::to_string(result) +
                              ")";
  // Under WSL2, NOT_READY from cuMemSetAccess means that Windows could not make a page resident.
  if (result == kOutOfMemory || result == kNotReady) throw DriverShortage(message);
  throw Error(TESSALLOC_DRIVER_ERROR, message);
}

}  // namespace tessalloc::cuda
