// Memory and events that cross to other processes, each of which has a machine of its own.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <string>

#include "calls.h"

using namespace simgpu;

namespace {

// cudaIpcMemHandle_t and cudaIpcEventHandle_t.
struct IpcHandle {
  pid_t process;
  int descriptor;
  uint64_t position;
  std::array<char, 48> unused;
};

Status describe_plain(Machine& machine, uintptr_t address, IpcHandle* out) {
  const auto position = machine.memory.position_of_plain(address);
  if (!position) return kInvalidValue;
  *out = {getpid(), machine.memory.file(), *position, {}};
  return kOk;
}

}  // namespace

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr pointer) {
  return driver::call_in_context("cuIpcGetMemHandle", [&](Machine& machine, int) {
    return describe_plain(machine, pointer, reinterpret_cast<IpcHandle*>(out));
  });
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return driver::call_on_mappings("cuMemExportToShareableHandle", [&](Machine& machine) {
    if (flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return kInvalidValue;
    return machine.memory.export_handle(handle, *static_cast<int*>(out));
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* out, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return driver::call_on_mappings("cuMemImportFromShareableHandle", [&](Machine& machine) {
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return kInvalidValue;
    uint64_t handle = 0;
    const Status status =
        machine.memory.import_handle(static_cast<int>(address_of(descriptor)), handle);
    *out = handle;
    return status;
  });
}

extern "C" {

int cudaIpcGetMemHandle(IpcHandle* out, void* pointer) {
  return runtime::call("cudaIpcGetMemHandle", [&](Machine& machine, int) {
    return describe_plain(machine, address_of(pointer), out);
  });
}

int cudaIpcOpenMemHandle(void** out, IpcHandle handle, unsigned) {
  return runtime::call("cudaIpcOpenMemHandle", [&](Machine& machine, int device) {
    if (handle.process == getpid()) return kInvalidContext;
    const int file =
        Memory::open_at(std::to_string(handle.process), handle.descriptor, handle.position);
    uintptr_t base = 0;
    const Status status = machine.memory.import_plain(file, device, base);
    close(file);
    *out = reinterpret_cast<void*>(base);
    return status;
  });
}

int cudaIpcCloseMemHandle(void* pointer) {
  return runtime::call("cudaIpcCloseMemHandle", [&](Machine& machine, int device) {
    machine.synchronize_device(device);  // PyTorch relies on this
    return machine.memory.free_plain(address_of(pointer));
  });
}

// No queue spans processes, so an event finishes before it crosses.
int cudaIpcGetEventHandle(IpcHandle* out, CUevent event) {
  *out = {};
  return cuEventSynchronize(event);
}
int cudaIpcOpenEventHandle(void** out, IpcHandle) {
  return runtime::call("cudaIpcOpenEventHandle", [&](Machine& machine, int device) {
    return machine.create_event(device, *out);
  });
}

}  // extern "C"
