#include "driver.h"

#include <dlfcn.h>

#include <string>

#include "errors.h"

namespace tessalloc::paddle_ext {
namespace {

constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kEventWithoutTiming = 2;

template <class... Arguments>
int try_call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = library ? dlsym(library, name) : nullptr;
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  const int result = try_call(name, arguments...);
  if (result != 0) throw Failure(std::string(name) + " failed with " + std::to_string(result));
}

class InPrimaryContext {
 public:
  explicit InPrimaryContext(int ordinal) {
    void* context = nullptr;
    call("cuDeviceGet", &device_, ordinal);
    call("cuDevicePrimaryCtxRetain", &context, device_);
    call("cuCtxPushCurrent_v2", context);
  }
  InPrimaryContext(const InPrimaryContext&) = delete;
  InPrimaryContext& operator=(const InPrimaryContext&) = delete;
  ~InPrimaryContext() {
    void* context = nullptr;
    try_call("cuCtxPopCurrent_v2", &context);
    try_call("cuDevicePrimaryCtxRelease_v2", device_);
  }

 private:
  int device_ = 0;
};

}  // namespace

void* create_stream(int device) {
  const InPrimaryContext context(device);
  void* stream = nullptr;
  call("cuStreamCreate", &stream, kNonBlockingStream);
  return stream;
}

void follow(int device, void* follower, void* leader) {
  const InPrimaryContext context(device);
  int capturing = 0;
  call("cuStreamIsCapturing", leader, &capturing);
  if (capturing) return;
  void* event = nullptr;
  call("cuEventCreate", &event, kEventWithoutTiming);
  call("cuEventRecord", event, leader);
  call("cuStreamWaitEvent", follower, event, 0U);
  call("cuEventDestroy_v2", event);  // the wait outlives it
}

void synchronize(int device) {
  const InPrimaryContext context(device);
  call("cuCtxSynchronize");
}

}  // namespace tessalloc::paddle_ext
