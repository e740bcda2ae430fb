// The driver's primary and green contexts. A green one differs only in having its own null stream.
#include <cuda.h>

#include <atomic>
#include <vector>

#include "calls.h"

namespace {

using namespace simgpu;
using namespace simgpu::driver;

// A handle holds the device and the green context's number, and is null for no context.
constexpr int kHandlesPerDevice = 1 << 16;

CUcontext context_of(int device, int green = 0) {
  return reinterpret_cast<CUcontext>(static_cast<intptr_t>(device + 1) * kHandlesPerDevice + green);
}
int device_of(const void* context) {
  return static_cast<int>(address_of(context) / kHandlesPerDevice) - 1;
}

CUcontext current() { return context_of(current_context(), current_green_context()); }
void make_current(CUcontext context) {
  current_context() = device_of(context);
  current_green_context() = static_cast<int>(address_of(context) % kHandlesPerDevice);
}

thread_local std::vector<CUcontext> suspended_contexts;

}  // namespace

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  return call_on_device("cuDevicePrimaryCtxRetain", device, [&](Machine& machine) {
    machine.context_started[static_cast<size_t>(device)] = true;
    *out = context_of(device);
  });
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call_on_device("cuDevicePrimaryCtxRelease", device, [](Machine&) {});
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call_on_device("cuDevicePrimaryCtxGetState", device, [&](Machine& machine) {
    *flags = 0;
    *active = machine.context_started[static_cast<size_t>(device)] ? 1 : 0;
  });
}
CUresult cuCtxGetCurrent(CUcontext* out) {
  return call_on_device("cuCtxGetCurrent", 0, [&](Machine&) { *out = current(); });
}
CUresult cuCtxGetDevice(CUdevice* out) {
  return call_in_context("cuCtxGetDevice", [&](Machine&, int device) {
    *out = device;
    return kOk;
  });
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return call_on_device("cuCtxSetCurrent", 0, [&](Machine&) { make_current(context); });
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return call_on_device("cuCtxPushCurrent", device_of(context), [&](Machine&) {
    suspended_contexts.push_back(current());
    make_current(context);
  });
}
CUresult cuCtxPopCurrent(CUcontext* out) {
  return call_in_context("cuCtxPopCurrent", [&](Machine&, int) {
    if (out) *out = current();
    make_current(suspended_contexts.empty() ? nullptr : suspended_contexts.back());
    if (!suspended_contexts.empty()) suspended_contexts.pop_back();
    return kOk;
  });
}
CUresult cuCtxSynchronize() {
  return call_in_context("cuCtxSynchronize", [](Machine& machine, int device) {
    return machine.synchronize_device(device);
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return call("cuCtxRecordEvent", [&](Machine& machine) {
    return machine.record_context_event(device_of(context), event);
  });
}

CUresult cuGreenCtxCreate(CUgreenCtx* out, CUdevResourceDesc, CUdevice device, unsigned) {
  static std::atomic<int> made{0};
  return call_on_device("cuGreenCtxCreate", device, [&](Machine&) {
    *out = reinterpret_cast<CUgreenCtx>(context_of(device, ++made));
  });
}
CUresult cuCtxFromGreenCtx(CUcontext* out, CUgreenCtx green) {
  *out = reinterpret_cast<CUcontext>(green);
  return CUDA_SUCCESS;
}
CUresult cuGreenCtxStreamCreate(CUstream* out, CUgreenCtx green, unsigned, int) {
  return call_on_device("cuGreenCtxStreamCreate", device_of(green), [&](Machine& machine) {
    *out = reinterpret_cast<CUstream>(&machine.queues.create_stream(device_of(green)));
  });
}
CUresult cuGreenCtxDestroy(CUgreenCtx) { return CUDA_SUCCESS; }
