// Paddle passes a request down a chain: statistics, retries, StreamSafeCUDAAllocator, the cache
// (AutoGrowthBestFitAllocator), CUDAAllocator, and RecordedGpuMalloc, which calls cudaMalloc.
// As the chain is built the cache is left out, and the last link is ours. So Paddle makes all its
// own objects, whose layout differs between versions, and no library's own allocation is touched.
#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "attach.h"
#include "captures.h"
#include "current_streams.h"
#include "errors.h"
#include "fork_safe_mutex.h"
#include "statistics.h"

namespace tessalloc::paddle_ext {

// Any link of the chain.
struct Allocator {
  virtual ~Allocator() = default;
};
using SharedAllocator = std::shared_ptr<Allocator>;

namespace {

constexpr int kCudaSuccess = 0;
constexpr int kCudaOutOfMemory = 2;
constexpr size_t kPaddleAlignment = 256;  // what its cache rounds to, and memory_allocated counts

struct Chains {
  std::map<const Allocator*, SharedAllocator> below_cache;
  std::set<const Allocator*> of_graphs;  // the StreamSafeCUDAAllocators that keep their cache
};

Chains& chains() {
  static auto* const instance = new Chains;
  return *instance;
}

void note_cache(const Allocator* cache, const SharedAllocator& below, bool is_ordinary) {
  const std::lock_guard lock(fork_safe_mutex<Chains>());
  const Allocator& link = *below;
  const std::string_view type = typeid(link).name();
  if (is_ordinary && type == "N6paddle6memory10allocation13CUDAAllocatorE") {
    chains().below_cache[cache] = below;
  } else {
    chains().below_cache.erase(cache);
  }
}

bool will_be_left_out(const Allocator* cache) {
  const bool can_serve = serving || !missing_symbol();
  const std::lock_guard lock(fork_safe_mutex<Chains>());
  return can_serve && chains().below_cache.count(cache) != 0;
}

void leave_cache_out(const Allocator* above, SharedAllocator& cache, bool for_graph) {
  const bool can_serve = serving || !missing_symbol();
  const std::lock_guard lock(fork_safe_mutex<Chains>());
  const auto below = chains().below_cache.extract(cache.get());
  if (for_graph) {
    chains().of_graphs.insert(above);
    return;
  }
  chains().of_graphs.erase(above);
  if (!below || !can_serve) return;
  cache = below.mapped();
  serving = true;
}

// A call of StreamSafeCUDAAllocator::AllocateImpl, which tries twice.
struct Request {
  const Allocator* allocator;
  bool is_hopeless;  // refused, and nothing has been freed since
};
thread_local Request* request = nullptr;
thread_local std::string latest_refusal;

class Requesting {
 public:
  explicit Requesting(Request& current) : outer_(std::exchange(request, &current)) {}
  Requesting(const Requesting&) = delete;
  Requesting& operator=(const Requesting&) = delete;
  ~Requesting() { request = outer_; }

 private:
  Request* outer_;
};

Original<void*(const Allocator*)> stream_of_allocator(STREAM_SAFE_STREAM);
Original<uint64_t(int)> limit_of_device(GPU_LIMIT);

// FLAGS_gpu_memory_limit_mb, which Paddle enforces in the link that is replaced.
void apply_limit_once(int device) {
  static std::array<std::atomic<bool>, kMostDevices> applied{};
  std::atomic<bool>& done = applied[static_cast<size_t>(device)];
  if (done) return;
  if (const uint64_t limit = limit_of_device(device))
    check(tessalloc_set_limit(core, device, limit));
  done = true;
}

// A graph's cache may have no StreamSafeCUDAAllocator above it.
std::optional<Capture> capture_to_serve(const Request* current, int device) {
  if (!is_any_capture_open()) return std::nullopt;
  if (current) {
    const std::lock_guard lock(fork_safe_mutex<Chains>());
    if (!chains().of_graphs.count(current->allocator)) return std::nullopt;
  }
  return open_capture(device);
}

int to_cuda(tessalloc_status status) {
  if (status == TESSALLOC_OUT_OF_MEMORY) {
    latest_refusal = tessalloc_last_error();
    return kCudaOutOfMemory;
  }
  check(status);
  return kCudaSuccess;
}

int serve(Request& current, void** out, size_t bytes, int device) {
  if (current.is_hopeless) return kCudaOutOfMemory;
  apply_limit_once(device);
  const tessalloc_stream stream = stream_in_use(device, stream_of_allocator(current.allocator));
  const int result = to_cuda(tessalloc_allocate(core, bytes, stream, out));
  if (result == kCudaSuccess) {
    note_allocation(*out, stream);
  } else {
    current.is_hopeless = true;
    // Paddle holds on to freed blocks that another stream still reads, and does not wait for them.
    synchronize_unless_capturing(device);
  }
  return result;
}

}  // namespace

// A cache that may not free its chunks is a graph's. An argument that is a shared_ptr by value
// arrives as an address too.
REPLACE(NEW_AUTO_GROWTH_2, void, new_cache_2, Allocator* self, const SharedAllocator& below,
        size_t alignment, size_t chunk_size, bool frees_chunks) {
  note_cache(self, below, frees_chunks);
  paddles_new_cache_2(self, below, alignment, chunk_size, frees_chunks);
}
REPLACE(NEW_AUTO_GROWTH_3, void, new_cache_3, Allocator* self, SharedAllocator& below,
        size_t alignment, size_t chunk_size, bool frees_chunks, int padding) {
  note_cache(self, below, frees_chunks && padding == 0);
  paddles_new_cache_3(self, below, alignment, chunk_size, frees_chunks, padding);
}

// FLAGS_large_pool_pre_alloc_in_mb and its small twin fill the cache before the rest of the chain
// is built. Paddle keeps the cache alive, so nothing could ever use that memory.
REPLACE(PREALLOCATE_3, void, preallocate, Allocator* self) {
  if (!will_be_left_out(self)) paddles_preallocate(self);
}

REPLACE(NEW_STREAM_SAFE, void, new_stream_safe, Allocator* self, SharedAllocator& below,
        Place place, void* stream, bool for_graph) {
  leave_cache_out(self, below, for_graph);
  paddles_new_stream_safe(self, below, place, stream, for_graph);
}

REPLACE(STREAM_SAFE_ALLOCATE, void*, allocate, Allocator* self, size_t bytes) {
  if (!serving) return paddles_allocate(self, bytes);
  const size_t rounded = (bytes + kPaddleAlignment - 1) / kPaddleAlignment * kPaddleAlignment;
  Request current{self, false};
  const Requesting scope(current);
  return paddles_allocate(self, std::max(bytes, rounded));  // which may have wrapped around
}

REPLACE(UNCACHED_ALLOCATE, void*, allocate_uncached, Allocator* self, size_t bytes) {
  try {
    return paddles_allocate_uncached(self, bytes);
  } catch (std::exception& error) {
    if (is_bad_alloc(error) && !latest_refusal.empty()) explain(error, latest_refusal);
    throw;
  }
}

REPLACE(GPU_MALLOC, int, gpu_malloc, void** out, size_t bytes, int device, bool managed) {
  if (!managed) {
    Request* const current = request;
    if (const auto capture = capture_to_serve(current, device)) {
      return to_cuda(
          tessalloc_pool_allocate(core, capture->pool, bytes, capture->stream, nullptr, out));
    }
    if (current) return serve(*current, out, bytes, device);
  }
  latest_refusal.clear();
  return paddles_gpu_malloc(out, bytes, device, managed);
}

REPLACE(GPU_FREE, void, gpu_free, void* block, size_t bytes, int device) {
  if (serving) {
    if (request) request->is_hopeless = false;
    record_streams(device, block);
    if (tessalloc_free(core, block) != TESSALLOC_INVALID_ARGUMENT) return;
  }
  paddles_gpu_free(block, bytes, device);
}

// This is `empty_cache`. Paddle also calls it after a refusal, when idle pages have been tried.
REPLACE(STREAM_SAFE_RELEASE, uint64_t, release, Allocator* self, const Place& place) {
  const uint64_t theirs = paddles_release(self, place);
  if (!serving || request) return theirs;
  const int64_t removed = reserved_bytes(place.device).removed;
  check(tessalloc_empty_cache(core));
  return theirs + static_cast<uint64_t>(reserved_bytes(place.device).removed - removed);
}

}  // namespace tessalloc::paddle_ext
