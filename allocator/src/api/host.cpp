#include "tessalloc/host.h"

#include <sstream>

#include "api/handle.h"
#include "os/host_memory.h"

using namespace tessalloc;

tessalloc_status tessalloc_pinned_allocate(tessalloc_allocator* allocator, size_t bytes, int device,
                                           void** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    if (bytes == 0) return;
    checked(allocator).begin_using_driver();
    *out = reinterpret_cast<void*>(allocator->pinned().allocate(
        bytes, [&]() -> Driver& { return allocator->device(device).gpu().driver; }));
  });
}

tessalloc_status tessalloc_pinned_record_stream(tessalloc_allocator* allocator, void* pointer,
                                                tessalloc_stream stream, int* found) {
  if (found) *found = 0;
  return unless_abandoned(allocator, [&] {
    const bool ours = allocator->pinned().record_stream(
        reinterpret_cast<Address>(pointer), allocator->device(stream.device).gpu().driver,
        stream.handle);
    if (found) *found = ours ? 1 : 0;
  });
}

tessalloc_status tessalloc_pinned_free(tessalloc_allocator* allocator, void* pointer) {
  return unless_abandoned(allocator, [&] {
    if (!pointer || allocator->pinned().free(reinterpret_cast<Address>(pointer))) return;
    std::ostringstream text;
    text << pointer << " is not the start of a live pinned block";
    throw Error(TESSALLOC_INVALID_ARGUMENT, text.str());
  });
}

tessalloc_status tessalloc_pinned_empty_cache(tessalloc_allocator* allocator) {
  return unless_abandoned(allocator, [&] { allocator->pinned().empty_cache(); });
}

tessalloc_status tessalloc_pinned_get_stats(tessalloc_allocator* allocator,
                                            tessalloc_pinned_stats* out, size_t out_size) {
  return guarded([&] {
    const bool abandoned = checked(allocator).is_abandoned();
    copy_out(abandoned ? tessalloc_pinned_stats{} : allocator->pinned().stats(),
             required(out, "out"), out_size);
  });
}

tessalloc_status tessalloc_pinned_reset_peaks(tessalloc_allocator* allocator) {
  return unless_abandoned(allocator, [&] { allocator->pinned().reset_peaks(); });
}

tessalloc_status tessalloc_pinned_reset_totals(tessalloc_allocator* allocator) {
  return unless_abandoned(allocator, [&] { allocator->pinned().reset_totals(); });
}

tessalloc_status tessalloc_get_host_memory(tessalloc_host_memory* out, size_t out_size) {
  return guarded([&] { copy_out(os::host_memory(), required(out, "out"), out_size); });
}

tessalloc_status tessalloc_read_switches(const char* settings, tessalloc_switches* out,
                                         size_t out_size) {
  return guarded(
      [&] { copy_out(Settings::load(settings).switches, required(out, "out"), out_size); });
}
