// The calls through which simgpu.computing tells the machine about PyTorch's operators.
#include <memory>
#include <utility>
#include <vector>

#include "machine.h"
#include "simgpu.h"

using namespace simgpu;

void simgpu_begin_operator(const char* name) {
  const std::lock_guard lock(Machine::mutex());
  current_operator() = {Machine::instance()->keep_name(name), false};
}

int simgpu_end_operator() { return std::exchange(current_operator(), {}).read_back ? 1 : 0; }

void simgpu_call_without_gil(const simgpu_boxed_kernel* kernel, const void* op, uint64_t keys,
                             void* stack) {
  const std::unique_ptr<void, void (*)(void*)> released(kernel->release_gil(), kernel->take_gil);
  kernel->function(kernel->functor, op, keys, stack);
}

int simgpu_launch_operator(int device, void* stream, const char* name, const int64_t* tensors,
                           size_t count, void (*compute)()) {
  const auto next = [&] { return static_cast<size_t>(*tensors++); };
  Operation operation;
  for (size_t i = 0; i < count; ++i) {
    const uintptr_t begin = next();
    const bool writes = next() != 0;
    const size_t item_size = next();
    std::vector<Dimension> dimensions(next());
    for (Dimension& dimension : dimensions) dimension.size = next();
    for (Dimension& dimension : dimensions) dimension.stride = next() * item_size;
    operation.accesses.push_back(strided_access(begin, item_size, std::move(dimensions), writes));
  }
  if (compute) operation.effect = compute;
  const std::lock_guard lock(Machine::mutex());
  Machine& machine = *Machine::instance();
  operation.name = machine.keep_name(name);
  return machine.submit(device, stream, std::move(operation));
}
