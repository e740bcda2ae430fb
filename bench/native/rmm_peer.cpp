// RMM's pool, from the last release that is all headers. Later ones link a CUDA runtime statically,
// which cannot start on the simulated GPU.
#include <c10/cuda/CUDAStream.h>

// clang-tidy 14 cannot parse the attribute that RMM gives its namespace.
#include <rmm/detail/export.hpp>
#undef RMM_NAMESPACE
#define RMM_NAMESPACE rmm

#include <rmm/mr/device/cuda_memory_resource.hpp>
#include <rmm/mr/device/pool_memory_resource.hpp>

#include "peer.h"

namespace bench {
namespace {

using Pool = rmm::mr::pool_memory_resource<rmm::mr::cuda_memory_resource>;

// A free must repeat the request's size and stream.
struct Allocation {
  Pool& pool;
  size_t bytes;
  cudaStream_t stream;
  void* pointer = pool.allocate(bytes, stream);
};

void release(void* context) {
  const std::unique_ptr<Allocation> gone(static_cast<Allocation*>(context));
  gone->pool.deallocate(gone->pointer, gone->bytes, gone->stream);
}

// At its best: with all the memory at once, in one block.
size_t pool_size(size_t limit) {
  const size_t available = rmm::available_device_memory().first;
  return rmm::align_down(limit ? std::min(limit, available) : available, size_t{2} << 20);
}

class RmmPeer final : public Peer {
 public:
  explicit RmmPeer(size_t size) : pool_(&upstream_, size, size) {}
  c10::DataPtr allocate(size_t bytes) override {
    auto* made = new Allocation{pool_, bytes, c10::cuda::getCurrentCUDAStream().stream()};
    return {made->pointer, made, &release, c10::Device(c10::kCUDA, 0)};
  }
  size_t peak_reserved() override { return pool_.pool_size(); }

 private:
  rmm::mr::cuda_memory_resource upstream_;
  Pool pool_;
};

}  // namespace

Peer* new_rmm_peer(size_t limit) { return new RmmPeer(pool_size(limit)); }

}  // namespace bench
