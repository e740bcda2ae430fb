// Stream capture, after "Creating a Graph Using Stream Capture" in the Programming Guide.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "queues.h"

namespace simgpu {

// cuda.h's CUstreamCaptureMode.
enum CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };

// The calling thread's.
CaptureMode& capture_mode();

struct Node {
  const Stream* stream;
  uint64_t number;
  Operation operation;
};

using Graph = std::vector<Node>;
// Each calls its destructor with its last reference.
using UserObjects = std::vector<std::shared_ptr<void>>;

struct Capture {
  uint64_t id = 0;
  CaptureMode mode = kGlobal;
  std::thread::id thread;
  Stream* origin = nullptr;
  bool invalidated = false;
  std::map<Stream*, Clock> streams;  // which nodes come before each stream's next
  Graph graph;
  UserObjects objects;

  // Names both sides if it conflicts with a node that is not ordered before it.
  std::optional<std::string> add(Stream& stream, Operation operation);
};

class Captures {
 public:
  bool any() const { return !active_.empty(); }
  Capture* of(const Stream& stream);
  // The capture, still under way, in which the event was last recorded.
  Capture* of(const Event& event);

  void begin(Stream& stream, CaptureMode mode);
  // Ends the capture that began on the stream, whatever it returns.
  Status end(Stream& stream, void*& graph);
  // The handle of a graph under capture is that of its Capture.
  Status give(void* graph, std::shared_ptr<void> object);

  // Invalidates the captures that forbid this thread to make the call, and says if there were any.
  bool forbid(std::string_view call);
  // Likewise for those on a device.
  bool invalidate_all(int device);
  bool any_on(int device) const;

  // Graphs and their instances are alike here. Null for an unknown handle.
  const Graph* graph(void* handle) const;
  void* add_graph(Graph graph, UserObjects objects);
  void* instantiate(void* handle) { return add_graph(*graph(handle), objects_[handle]); }
  Status destroy_graph(void* handle);

 private:
  std::list<Capture> active_;
  std::map<void*, std::unique_ptr<Graph>> graphs_;
  std::map<void*, UserObjects> objects_;
  uint64_t next_id_ = 1;
};

}  // namespace simgpu
