// Enough of NCCL for DDP and FSDP. Collectives check their buffers and move bytes between ranks
// through files in TMPDIR, but add nothing up. Like the real one, a communicator takes device
// memory for itself, through cuGetProcAddress.
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "calls.h"
#include "simgpu.h"

namespace {

using namespace simgpu;

constexpr int kCudaError = 1;
constexpr int kSystemError = 2;
constexpr size_t kBufferBytes = 64 * kMiB;

struct UniqueId {
  std::array<char, 128> folder;
};

struct Communicator {
  std::filesystem::path folder;
  int ranks, rank, device;
  CUmemGenericAllocationHandle buffer = 0;
  size_t exchanges = 0;
};

size_t bytes_of(size_t count, int type) {
  constexpr std::array<size_t, 12> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kSizes.at(static_cast<size_t>(type));
}

int copy(const Communicator& world, void* stream, void* to, const void* from, size_t size) {
  const Status status = enter("ncclKernel", [&](Machine& machine) {
    return machine.copy(world.device, stream, to, from, size, false);
  });
  return status == kOk ? 0 : kCudaError;
}

size_t copy_limit() {
  const std::lock_guard lock(Machine::mutex());
  return Machine::instance()->copy_limit;
}

// Gives every rank's bytes to every rank. `place(rank)` is where they go, or null.
template <class Place>
int exchange(Communicator& world, void* stream, const void* mine, size_t size, Place&& place) {
  const auto file = [&, number = world.exchanges++](int rank) {
    return world.folder / (std::to_string(number) + "." + std::to_string(rank));
  };
  std::vector<char> bytes(size <= copy_limit() ? size : 1);
  const auto length = static_cast<std::streamsize>(bytes.size());
  if (copy(world, stream, bytes.data(), mine, size) != 0) return kCudaError;
  const auto partial = file(world.rank).concat(".partial");
  std::ofstream(partial, std::ios::binary).write(bytes.data(), length);
  std::filesystem::rename(partial, file(world.rank));

  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  for (int rank = 0; rank < world.ranks; ++rank) {
    while (!std::filesystem::exists(file(rank))) {
      if (std::chrono::steady_clock::now() > deadline) return kSystemError;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::ifstream(file(rank), std::ios::binary).read(bytes.data(), length);
    if (place(rank) && copy(world, stream, place(rank), bytes.data(), size) != 0) return kCudaError;
  }
  return 0;
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* out) {
  *out = {};
  (std::filesystem::temp_directory_path() / "ncclXXXXXX").string().copy(out->folder.data(), 127);
  return mkdtemp(out->folder.data()) ? 0 : kSystemError;
}

int ncclCommInitRankConfig(Communicator** out, int ranks, UniqueId id, int rank, void*) {
  Communicator world{id.folder.data(), ranks, rank, std::max(current_context(), 0)};
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const auto look_up =
      reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(driver, "cuGetProcAddress_v2"));
  decltype(&cuMemCreate) create = nullptr;
  look_up("cuMemCreate", reinterpret_cast<void**>(&create), CUDA_VERSION, 0, nullptr);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, world.device};
  if (create(&world.buffer, kBufferBytes, &properties, 0) != CUDA_SUCCESS) return kCudaError;
  *out = new Communicator(world);
  return 0;
}

int ncclCommDestroy(Communicator* world) {
  cuMemRelease(world->buffer);
  delete world;
  return 0;
}
int ncclCommAbort(Communicator* world) { return ncclCommDestroy(world); }
int ncclCommFinalize() { return 0; }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

int ncclCommRegister(Communicator*, void* pointer, size_t size, Range** handle) {
  if (simgpu_register(pointer, size, 1) != 0) return kCudaError;
  *handle = new Range{address_of(pointer), size};
  return 0;
}
int ncclCommDeregister(Communicator*, Range* handle) {
  const int status = simgpu_register(reinterpret_cast<void*>(handle->begin), handle->size, -1);
  delete handle;
  return status == 0 ? 0 : kCudaError;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int, Communicator* world,
                  void* stream) {
  return exchange(*world, stream, from, bytes_of(count, type),
                  [&](int rank) { return rank == 0 ? to : nullptr; });
}
int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, Communicator* world,
                  void* stream) {
  return exchange(*world, stream, world->rank == root ? from : to, bytes_of(count, type),
                  [&](int rank) { return rank == root ? to : nullptr; });
}
int ncclBcast(void* buffer, size_t count, int type, int root, Communicator* world, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, world, stream);
}
int ncclAllGather(const void* from, char* to, size_t count, int type, Communicator* world,
                  void* stream) {
  const size_t size = bytes_of(count, type);
  return exchange(*world, stream, from, size,
                  [&](int rank) { return to + size * static_cast<size_t>(rank); });
}
int ncclReduceScatter(const char* from, void* to, size_t count, int type, int, Communicator* world,
                      void* stream) {
  const size_t size = bytes_of(count, type);
  return copy(*world, stream, to, from + size * static_cast<size_t>(world->rank), size);
}

}  // extern "C"
