#include "peer.h"

#include <c10/cuda/CUDACachingAllocator.h>

#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
#include <c10/cuda/PeerToPeerAccess.h>
#endif
#include <algorithm>
#include <vector>

#include "install.h"

namespace bench {
namespace {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;

class TorchPeer final : public Peer {
 public:
  TorchPeer(CUDAAllocator& allocator, size_t limit) : allocator_(allocator) {
    allocator.init(c10::cuda::device_count());
    if (limit == 0) return;
    size_t available = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&available, &total));
    allocator.setMemoryFraction(
        std::min(1.0, static_cast<double>(limit) / static_cast<double>(total)), 0);
  }
  c10::DataPtr allocate(size_t bytes) override { return allocator_.allocate(bytes); }
  size_t peak_reserved() override {
    return static_cast<size_t>(allocator_.getDeviceStats(0).reserved_bytes[0].peak);
  }

 private:
  CUDAAllocator& allocator_;
};

}  // namespace

std::unique_ptr<Peer> open_peer(const std::string& name, size_t limit) {
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
  c10::cuda::detail::init_p2p_access_cache(c10::cuda::device_count());
#endif
  C10_CUDA_CHECK(cudaFree(nullptr));
  if (name == "RMM") return std::unique_ptr<Peer>(LOADED(new_rmm_peer)(limit));
  tessalloc_allocator* core = nullptr;
  if (name == "Tessalloc") {
    TORCH_CHECK(LOADED(tessalloc_create)(nullptr, &core) == TESSALLOC_OK,
                LOADED(tessalloc_last_error)());
    TORCH_CHECK(LOADED(tessalloc_torch_install)(core, 0, 1));
  }
  auto peer = std::make_unique<TorchPeer>(*c10::cuda::CUDACachingAllocator::get(), limit);
  peer->core = core;
  return peer;
}

c10::cuda::CUDAStream stream(uint64_t number) {
  // PyTorch has 32 streams of each priority.
  static const std::vector<c10::cuda::CUDAStream> streams = [] {
    std::vector made = {c10::cuda::getDefaultCUDAStream()};
    while (made.size() < 64) made.push_back(c10::cuda::getStreamFromPool(made.size() > 32));
    return made;
  }();
  return streams.at(number);
}

void use_stream(uint64_t number) {
  thread_local uint64_t current = 0;
  if (number != current) c10::cuda::setCurrentCUDAStream(stream(current = number));
}

}  // namespace bench
