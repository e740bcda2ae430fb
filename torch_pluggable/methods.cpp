#include "methods.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "pluggable.h"
#include "tessalloc/inspect.h"

namespace tessalloc::pluggable {
namespace {

std::atomic<bool> has_cuda_started{false};
thread_local bool is_enabling_peer_access = false;

// PyTorch's profiler takes a device's two levels with each event.
template <class Report>
void tell_profiler(int device, Report&& report) {
  tessalloc_stats stats;
  check(tessalloc_get_stats(core, device, &stats, sizeof stats));
  report(static_cast<size_t>(stats.allocated_bytes[TESSALLOC_ALL].current),
         static_cast<size_t>(stats.reserved_bytes[TESSALLOC_ALL].current),
         Device{kCuda, static_cast<int8_t>(device)});
}

void report_block(void* pointer, const tessalloc_location& block, int sign) {
  tell_profiler(block.device, [&](auto... levels) {
    torch.report_usage(pointer, sign * static_cast<int64_t>(block.bytes), levels...);
  });
}

bool is_profiled(void* pointer, tessalloc_location& block) {
  return torch.is_profiling() &&
         tessalloc_locate(core, pointer, &block, sizeof block) == TESSALLOC_OK;
}

[[noreturn, gnu::noinline]] void fail_request(tessalloc_status status, size_t bytes, int device) {
  const std::string message = tessalloc_last_error();
  if (status == TESSALLOC_OUT_OF_MEMORY) {
    tell_profiler(device, [&](auto... levels) {
      torch.report_refusal(static_cast<int64_t>(bytes), levels...);
    });
  }
  fail(status, message);
}

void* allocate_block(size_t bytes, tessalloc_stream stream) {
  if (bytes == 0) return nullptr;
  void* pointer = nullptr;
  const tessalloc_pool pool = pool_of(stream);
  const tessalloc_status status =
      pool.first == 0 && pool.second == 0
          ? tessalloc_allocate(core, bytes, stream, &pointer)
          : tessalloc_pool_allocate(core, pool, bytes, stream, nullptr, &pointer);
  if (status != TESSALLOC_OK) fail_request(status, bytes, stream.device);
  if (tessalloc_location block; is_profiled(pointer, block)) report_block(pointer, block, 1);
  return pointer;
}

}  // namespace

void free_block(void* pointer) {
  tessalloc_location block;
  const bool is_reported = is_profiled(pointer, block);
  check(tessalloc_free(core, pointer));
  if (is_reported) report_block(pointer, block, -1);
}

// PyTorch's would say yes from the start, and then the settings could not be changed.
void init(void* /*self*/, int /*device_count*/) { has_cuda_started = true; }
bool initialized(void* /*self*/) { return has_cuda_started; }
TorchString name(void* /*self*/) { return TorchString("tessalloc"); }

DataPtr allocate(void* /*self*/, size_t bytes) {
  const tessalloc_stream stream = current_stream();
  return {allocate_block(bytes, stream), &free_block, {kCuda, static_cast<int8_t>(stream.device)}};
}

Deleter raw_deleter(void* /*self*/) { return &free_block; }
void* raw_alloc(void* /*self*/, size_t bytes) { return allocate_block(bytes, current_stream()); }
void* raw_alloc_with_stream(void* /*self*/, size_t bytes, void* stream) {
  return allocate_block(bytes, {stream, current_stream().device, 0});
}
void raw_delete(void* /*self*/, void* pointer) { free_block(pointer); }

void record_stream(void* /*self*/, const DataPtr& data, CudaStream stream) {
  // Tensors made from DLPack or a raw pointer are someone else's.
  if (data.deleter != &free_block || !data.context) return;
  check(tessalloc_record_stream(core, data.context, describe(stream)));
}

void cache_info(void* /*self*/, int8_t device, size_t* largest_block) {
  size_t ours = 0;
  check(tessalloc_largest_available(core, device, &ours));
  *largest_block = std::max(ours, *largest_block);
}

void reset_accumulated_stats(void* /*self*/, int8_t device) {
  check(tessalloc_reset_totals(core, device));
}
void reset_peak_stats(void* /*self*/, int8_t device) { check(tessalloc_reset_peaks(core, device)); }

void enable_peer_access(void* self, int8_t accessor, int8_t owner) {
  torchs_enable_peer_access(self, accessor, owner);  // which covers plain segments
  check(tessalloc_allow_peer(core, owner, accessor));
}

int memcpy_async(void* /*self*/, void* to, int to_device, const void* from, int from_device,
                 size_t bytes, void* stream, bool has_peer_access) {
  constexpr int kDeviceToDevice = 3;
  const bool is_in_reach = has_peer_access || to_device == from_device;
  return is_in_reach ? torch.copy(to, from, bytes, kDeviceToDevice, stream)
                     : torch.copy_to_peer(to, to_device, from, from_device, bytes, stream);
}

// Yes makes a copy without peer access use cudaMemcpyPeerAsync, which mapped memory needs. No makes
// PyTorch enable that access in the usual way.
bool needs_pool_specific_peer_access(void* /*self*/) { return !is_enabling_peer_access; }

bool get_peer_access(int accessor, int owner) {
  struct Enabling {
    Enabling() { is_enabling_peer_access = true; }
    ~Enabling() { is_enabling_peer_access = false; }
  } const enabling;
  const bool has_access = torchs_get_peer_access(accessor, owner);
  if (has_access && accessor != owner) check(tessalloc_allow_peer(core, owner, accessor));
  return has_access;
}

Snapshot snapshot(void* /*self*/, PoolId pool, bool with_traces) {
  return replaced_snapshot(replaced_allocator, pool, with_traces);
}

void attach_trace_tracker() {}

void refuse_capture() {
  fail(TESSALLOC_UNSUPPORTED,
       "a CUDA graph's memory cannot be protected before torch 2.3. Upgrade torch, or set "
       "TESSALLOC_CONF=device:off");
}

}  // namespace tessalloc::pluggable

namespace pluggable = tessalloc::pluggable;

void* tessalloc_pluggable_allocate(size_t bytes, int device, void* stream) {
  return pluggable::allocate_block(bytes, {stream, device, 0});
}

void tessalloc_pluggable_free(void* pointer, size_t /*bytes*/, int /*device*/, void* /*stream*/) {
  pluggable::free_block(pointer);
}

void tessalloc_pluggable_empty_cache() { pluggable::check(tessalloc_empty_cache(pluggable::core)); }

int tessalloc_pluggable_set_core(tessalloc_allocator* fresh) {
  if (pluggable::has_cuda_started) return 0;
  tessalloc_destroy(std::exchange(pluggable::core, fresh));
  return 1;
}

tessalloc_allocator* tessalloc_torch_core() { return pluggable::core; }
