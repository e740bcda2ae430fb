// Capture and graphs, for the runtime and the driver.
#include <utility>

#include "calls.h"

namespace {

using namespace simgpu;

Status begin(Machine& machine, int device, void* handle, int mode) {
  return machine.with_stream(device, handle, [&](Stream& stream) {
    if (address_of(handle) <= 1) return kIllegalInCapture;  // the legacy stream
    if (machine.captures.of(stream)) return kIllegalState;
    machine.captures.begin(stream, static_cast<CaptureMode>(mode));
    return kOk;
  });
}

Status end(Machine& machine, int device, void* handle, void** graph) {
  return machine.with_stream(device, handle,
                             [&](Stream& stream) { return machine.captures.end(stream, *graph); });
}

Status describe(Machine& machine, int device, void* handle, void* status, uint64_t* id,
                void** graph = nullptr) {
  return machine.with_stream(device, handle, [&](Stream& stream) {
    Capture* capture = machine.captures.of(stream);
    *static_cast<int*>(status) = capture ? 1 + static_cast<int>(capture->invalidated) : 0;
    if (capture && id) *id = capture->id;
    if (capture && graph) *graph = capture;
    return kOk;
  });
}

template <class Body>
int with_graph(const char* name, void* handle, Body&& body) {
  return runtime::call(name, [&](Machine& machine, int device) {
    const Graph* graph = machine.captures.graph(handle);
    return graph ? body(machine, device, *graph) : kInvalidValue;
  });
}

}  // namespace

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return driver::call_in_context("cuStreamBeginCapture", [&](Machine& machine, int device) {
    return begin(machine, device, stream, mode);
  });
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return driver::call_in_context("cuStreamEndCapture", [&](Machine& machine, int device) {
    return end(machine, device, stream, reinterpret_cast<void**>(graph));
  });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* out) {
  return driver::call_in_context("cuStreamIsCapturing", [&](Machine& machine, int device) {
    return describe(machine, device, stream, out, nullptr);
  });
}
// The object is the one reference that the graph is then given.
CUresult cuUserObjectCreate(CUuserObject* out, void* held, CUhostFn destroy, unsigned, unsigned) {
  *out = reinterpret_cast<CUuserObject>(new std::shared_ptr<void>(held, destroy));
  return CUDA_SUCCESS;
}
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned flags) {
  return driver::call("cuGraphRetainUserObject", [&](Machine& machine) {
    auto* reference = reinterpret_cast<std::shared_ptr<void>*>(object);
    const Status status = machine.captures.give(graph, *reference);
    if (status == kOk && flags == CU_GRAPH_USER_OBJECT_MOVE) delete reference;
    return status;
  });
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  *mode = static_cast<CUstreamCaptureMode>(
      std::exchange(capture_mode(), static_cast<CaptureMode>(*mode)));
  return CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  return driver::call_in_context("cuGraphLaunch", [&](Machine& machine, int device) {
    const Graph* graph = machine.captures.graph(handle);
    return graph ? machine.launch_graph(device, stream, *graph) : kInvalidValue;
  });
}
// No kernel's arguments are kept, so there is no node to look into.
CUresult cuGraphNodeGetType(CUgraphNode, CUgraphNodeType* out) {
  *out = CU_GRAPH_NODE_TYPE_EMPTY;
  return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) {
  return driver::call("cuGraphDestroy",
                      [&](Machine& machine) { return machine.captures.destroy_graph(graph); });
}

extern "C" {

#if CUDA_VERSION >= 13000  // whose header no longer declares it, though its driver has it
int cuStreamGetCaptureInfo_v2(void* stream, void* status, uint64_t* id, void** graph) {
#else
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode**, size_t*) {
#endif
  return driver::call_in_context("cuStreamGetCaptureInfo", [&](Machine& machine, int device) {
    return describe(machine, device, stream, status, id, reinterpret_cast<void**>(graph));
  });
}

int cudaThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}
int cudaStreamBeginCapture(void* stream, int mode) {
  return runtime::call("cudaStreamBeginCapture", [&](Machine& machine, int device) {
    return begin(machine, device, stream, mode);
  });
}
int cudaStreamEndCapture(void* stream, void** graph) {
  return runtime::call("cudaStreamEndCapture", [&](Machine& machine, int device) {
    return end(machine, device, stream, graph);
  });
}
// Its further results, a graph's nodes and their edges, are not simulated.
int cudaStreamGetCaptureInfo(void* stream, int* status, uint64_t* id) {
  return runtime::call("cudaStreamGetCaptureInfo", [&](Machine& machine, int device) {
    return describe(machine, device, stream, status, id);
  });
}
int cudaStreamGetCaptureInfo_v2(void* stream, int* status, uint64_t* id) {
  return cudaStreamGetCaptureInfo(stream, status, id);
}
int cudaStreamIsCapturing(void* stream, int* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr);
}

int cudaGraphGetNodes(void* handle, const void** nodes, size_t* count) {
  return with_graph("cudaGraphGetNodes", handle, [&](Machine&, int, const Graph& graph) {
    for (size_t i = 0; nodes && i < std::min(*count, graph.size()); ++i) nodes[i] = &graph[i];
    *count = graph.size();
    return kOk;
  });
}
int cudaGraphInstantiate(void** out, void* handle) {
  return with_graph("cudaGraphInstantiate", handle, [&](Machine& machine, int, const Graph&) {
    *out = machine.captures.instantiate(handle);
    return kOk;
  });
}
int cudaGraphInstantiateWithFlags(void** out, void* graph) {
  return cudaGraphInstantiate(out, graph);
}
int cudaGraphLaunch(void* handle, void* stream) {
  return with_graph("cudaGraphLaunch", handle,
                    [&](Machine& machine, int device, const Graph& graph) {
                      return machine.launch_graph(device, stream, graph);
                    });
}
int cudaGraphDestroy(CUgraph graph) { return cuGraphDestroy(graph); }
int cudaGraphExecDestroy(CUgraph graph) { return cuGraphDestroy(graph); }

}  // extern "C"
