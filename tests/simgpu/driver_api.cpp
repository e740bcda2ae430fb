// The CUDA driver's entry points. cuda.h renames some to their _v2 symbols.
#include <cuda.h>

#include <cstdlib>
#include <vector>

#include "calls.h"

namespace {

using namespace simgpu;
using namespace simgpu::driver;

template <class Body>
CUresult call_on_device(const char* name, CUdevice device, Body&& body) {
  return call(name, [&](Machine& machine) {
    if (!machine.has_device(device)) return simgpu::kInvalidDevice;
    body(machine);
    return kOk;
  });
}

CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(static_cast<uintptr_t>(device + 1) * 16);
}
int device_of(CUcontext context) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(context) / 16) - 1;
}

thread_local std::vector<int> suspended_contexts;

}  // namespace

// Devices and contexts

CUresult cuInit(unsigned) {
  return call("cuInit", [](Machine&) { return kOk; });
}
CUresult cuDriverGetVersion(int* out) {
  *out = CUDA_VERSION;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult error, const char** out) {
  *out = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "SIMGPU_ERROR";
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char** out) { return cuGetErrorName(error, out); }
CUresult cuGetProcAddress(const char* name, void** out, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *out = simgpu::find_entry_point(name);
  if (status) *status = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* out) {
  return call_on_device("cuDeviceGetCount", 0, [&](Machine& machine) { *out = machine.devices; });
}
CUresult cuDeviceGet(CUdevice* out, int ordinal) {
  return call_on_device("cuDeviceGet", ordinal, [&](Machine&) { *out = ordinal; });
}
CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute which, CUdevice device) {
  return call_on_device("cuDeviceGetAttribute", device,
                        [&](Machine& machine) { *out = machine.attribute(which); });
}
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
  return call_on_device("cuCtxGetCurrent", 0,
                        [&](Machine&) { *out = context_of(current_context()); });
}
CUresult cuCtxGetDevice(CUdevice* out) {
  return call_in_context("cuCtxGetDevice", [&](Machine&, int device) {
    *out = device;
    return kOk;
  });
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return call_on_device("cuCtxSetCurrent", 0,
                        [&](Machine&) { current_context() = device_of(context); });
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return call_on_device("cuCtxPushCurrent", device_of(context), [&](Machine&) {
    suspended_contexts.push_back(current_context());
    current_context() = device_of(context);
  });
}
CUresult cuCtxPopCurrent(CUcontext* out) {
  return call_in_context("cuCtxPopCurrent", [&](Machine&, int device) {
    if (out) *out = context_of(device);
    current_context() = suspended_contexts.empty() ? -1 : suspended_contexts.back();
    if (!suspended_contexts.empty()) suspended_contexts.pop_back();
    return kOk;
  });
}
CUresult cuCtxSynchronize() {
  return call_in_context("cuCtxSynchronize", [](Machine& machine, int device) {
    return machine.synchronize_device(device);
  });
}

// Memory

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  return call_in_context("cuMemGetInfo", [&](Machine& machine, int device) {
    *total = machine.memory.capacity();
    *available = *total - machine.memory.usage(device).used;
    return kOk;
  });
}
CUresult cuMemAlloc(CUdeviceptr* out, size_t size) {
  return call_in_context("cuMemAlloc", [&](Machine& machine, int device) {
    uintptr_t base = 0;
    const Status status = machine.memory.allocate_plain(device, size, base);
    *out = base;
    return status;
  });
}
CUresult cuMemHostAlloc(void** out, size_t size, unsigned) {
  return call_in_context("cuMemHostAlloc", [&](Machine& machine, int) {
    if (posix_memalign(out, 4096, size) != 0) return simgpu::kOutOfMemory;
    return machine.memory.register_host({address_of(*out), size});
  });
}
CUresult cuMemFreeHost(void* base) {
  return call_in_context("cuMemFreeHost", [&](Machine& machine, int device) {
    if (machine.captures.any_on(device)) machine.violate("cuMemFreeHost was called in a capture");
    machine.may_block(device);
    const Status status = machine.memory.unregister_host(address_of(base));
    if (status == kOk) std::free(base);
    return status;
  });
}
CUresult cuMemFree(CUdeviceptr base) {
  return call_in_context("cuMemFree", [&](Machine& machine, int device) {
    machine.check_unused(machine.memory.plain_at(base).value_or(Range{}), "cuMemFree");
    machine.may_block(device);
    return machine.memory.free_plain(base);
  });
}
// For whole pages only.
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return call_in_context("cuMemcpyDtoD", [&](Machine& machine, int device) {
    return machine.submit(
        device, nullptr, {{{to, size}, {}, true}, {{from, size}, {}, false}}, [=] {
          Memory::copy_sparse(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size);
        });
  });
}
CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return call_on_mappings("cuMemGetAllocationGranularity", [&](Machine&) {
    *out = simgpu::kGranularity;
    return kOk;
  });
}
CUresult cuMemAddressReserve(CUdeviceptr* out, size_t size, size_t, CUdeviceptr,
                             unsigned long long flags) {
  return call_on_mappings("cuMemAddressReserve", [&](Machine& machine) {
    uintptr_t base = 0;
    const Status status = flags ? simgpu::kInvalidValue : machine.memory.reserve(size, base);
    *out = base;
    return status;
  });
}
CUresult cuMemAddressFree(CUdeviceptr base, size_t size) {
  return call_on_mappings("cuMemAddressFree", [&](Machine& machine) {
    return machine.memory.free_reservation({base, size});
  });
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return call_on_mappings("cuMemCreate", [&](Machine& machine) {
    const CUmemLocation& location = properties->location;
    const bool on_host = location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
    if (on_host && !machine.host_pages) return kNotSupported;
    if (flags || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
        !(on_host
              ? location.id == 0
              : location.type == CU_MEM_LOCATION_TYPE_DEVICE && machine.has_device(location.id))) {
      return kInvalidValue;
    }
    const Memory::Abilities abilities{
        (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0,
        properties->allocFlags.gpuDirectRDMACapable != 0, on_host};
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return kNotPermitted;
    if (!machine.sharing && (abilities.exportable || abilities.rdma)) return kNotSupported;
    uint64_t handle = 0;
    const Status status = machine.memory.create(location.id, size, abilities, handle);
    *out = handle;
    return status;
  });
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call_on_mappings("cuMemRelease",
                          [&](Machine& machine) { return machine.memory.release(handle); });
}
CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return call_on_mappings("cuMemMap", [&](Machine& machine) {
    if (machine.memory.is_held(handle))
      machine.violate("an exported or registered page was remapped");
    return flags ? simgpu::kInvalidValue : machine.memory.map({at, size}, offset, handle);
  });
}
CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc* grants, size_t count) {
  return call_on_mappings("cuMemSetAccess", [&](Machine& machine) {
    machine.may_block(machine.memory.owner(at).value_or(0));
    Status status = kOk;
    for (size_t i = 0; i < count && status == kOk; ++i) {
      const int device = grants[i].location.id;
      const bool allowed = grants[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
      const bool reaches = machine.peer_access || machine.memory.owner(at) == device;
      status = machine.has_device(device) && reaches
                   ? machine.memory.set_access({at, size}, device, allowed)
                   : simgpu::kInvalidDevice;
    }
    return status;
  });
}
CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
  return call_on_mappings("cuMemUnmap", [&](Machine& machine) {
    machine.check_unused({at, size}, "cuMemUnmap");
    machine.may_block(machine.memory.owner(at).value_or(0));
    return machine.memory.unmap({at, size});
  });
}

// Streams and events

CUresult cuStreamCreate(CUstream* out, unsigned) {
  return call_in_context("cuStreamCreate", [&](Machine& machine, int device) {
    *out = reinterpret_cast<CUstream>(&machine.queues.create_stream(device));
    return kOk;
  });
}
CUresult cuStreamDestroy(CUstream handle) {
  return call_in_context("cuStreamDestroy", [&](Machine& machine, int device) {
    return machine.with_stream(device, handle, [](Stream& stream) {
      stream.destroyed = true;  // its work goes on
      return kOk;
    });
  });
}
CUresult cuStreamQuery(CUstream stream) {
  return call_in_context("cuStreamQuery", [&](Machine& machine, int device) {
    return machine.query_stream(device, stream);
  });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return call_in_context("cuStreamSynchronize", [&](Machine& machine, int device) {
    return machine.synchronize_stream(device, stream);
  });
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call_in_context("cuStreamWaitEvent", [&](Machine& machine, int device) {
    return machine.wait_event(device, stream, event);
  });
}
CUresult cuEventCreate(CUevent* out, unsigned) {
  return call_in_context("cuEventCreate", [&](Machine& machine, int device) {
    return machine.create_event(device, *reinterpret_cast<void**>(out));
  });
}
CUresult cuEventDestroy(CUevent event) {
  return call("cuEventDestroy", [&](Machine& machine) { return machine.destroy_event(event); });
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call_in_context("cuEventRecord", [&](Machine& machine, int device) {
    return machine.record_event(device, event, stream);
  });
}
CUresult cuEventQuery(CUevent event) {
  return call("cuEventQuery", [&](Machine& machine) { return machine.query_event(event); });
}
CUresult cuEventSynchronize(CUevent event) {
  return call("cuEventSynchronize",
              [&](Machine& machine) { return machine.synchronize_event(event); });
}
