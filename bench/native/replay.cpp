// Usage: replay PEER. For each line "CAPACITY LAGS TRACE" of its input it replays that trace, in a
// fork, and prints the figures as JSON. With LAGS of 1 the simulated GPU stays a step behind.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <new>

#include "core.h"
#include "simgpu/simgpu.h"
#include "tessalloc/training.h"
#include "trace.h"

// Null on a real GPU.
#define SIMGPU(name) \
  reinterpret_cast<decltype(&simgpu_##name)>(dlsym(RTLD_DEFAULT, "simgpu_" #name))

namespace {

using tessalloc::torch_ext::core;

bool fits(bench::Peer& peer, bench::Trace& trace, bool lags) {
  const auto end_simulated_step = SIMGPU(end_step);
  const auto after = [&](const tessalloc_event& event, void* block) {
    if (event.kind == TESSALLOC_EVENT_ALLOCATE && block && lags) {
      C10_CUDA_CHECK(cudaMemsetAsync(block, 0, 1, c10::cuda::getCurrentCUDAStream()));
    } else if (event.kind == TESSALLOC_EVENT_STEP) {
      if (end_simulated_step) end_simulated_step();
      if (core) tessalloc_end_step(core, 0, nullptr);
    } else if (event.kind == TESSALLOC_EVENT_EPOCH && core) {
      tessalloc_end_epoch(core);
    }
  };
  try {
    trace.replay(peer, after);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  } catch (const std::bad_alloc&) {  // RMM's
    return false;
  }
}

[[noreturn]] void measure(const std::string& name, size_t capacity, bool lags,
                          const std::string& path) {
  const bool is_simulated = SIMGPU(reset) != nullptr;
  if (is_simulated) {
    SIMGPU(reset)(1, capacity, 1);
    SIMGPU(hold_work)(lags ? 1 : 0);
  }
  const auto peer = bench::open_peer(name, is_simulated ? 0 : capacity);
  bench::Trace trace(path);
  std::cout << std::boolalpha << "{\"fits\": " << fits(*peer, trace, lags)
            << ", \"reserved\": " << (is_simulated ? SIMGPU(peak)(0) : peer->peak_reserved());
  if (core) std::cout << ", \"remapped\": " << tessalloc::torch_ext::stats_of(0).remapped_bytes;
  if (is_simulated) {
    std::cout << ", \"calls\": " << SIMGPU(memory_calls)()
              << ", \"unmapped\": " << SIMGPU(unmapped_bytes)()
              << ", \"host_waits\": " << SIMGPU(host_waits)();
  }
  std::cout << '}' << std::endl;
  _exit(is_simulated && *SIMGPU(take_violations)() ? 1 : 0);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): a fork that fails ends the benchmark
int main(int argc, char** argv) {
  size_t capacity = 0;
  bool lags = false;
  for (std::string path;
       argc == 2 && std::getline(std::cin >> capacity >> lags >> std::ws, path);) {
    const pid_t child = fork();
    if (child == 0) measure(argv[1], capacity, lags, path);
    int status = -1;
    if (waitpid(child, &status, 0) < 0 || status != 0) return 1;
  }
  return argc == 2 ? 0 : 2;
}
