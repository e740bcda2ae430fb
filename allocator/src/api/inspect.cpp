#include "tessalloc/inspect.h"

#include "api/handle.h"

using namespace tessalloc;

tessalloc_status tessalloc_snapshot(tessalloc_allocator* allocator, int device, tessalloc_pool pool,
                                    const tessalloc_snapshot_visitor* visitor) {
  return if_open(allocator, device, [&](Device& open) {
    const auto& [visit_segment, visit_block, context] = required(visitor, "visitor");
    for (const SegmentView& view : open.inspector().snapshot(pool)) {
      if (visit_segment) visit_segment(context, &view.info);
      if (!visit_block) continue;
      for (const tessalloc_block_info& block : view.blocks) visit_block(context, &block);
    }
  });
}

tessalloc_status tessalloc_locate(tessalloc_allocator* allocator, void* pointer,
                                  tessalloc_location* out, size_t out_size) {
  return guarded([&] {
    on_owner(allocator, pointer, [&](Device& device, Address at) {
      const auto location = device.inspector().locate(at);
      if (location) copy_out(*location, required(out, "out"), out_size);
      return location.has_value();
    });
  });
}

tessalloc_status tessalloc_set_hooks(tessalloc_allocator* allocator, const tessalloc_hooks* hooks) {
  return unless_abandoned(allocator, [&] { allocator->hooks().set(required(hooks, "hooks")); });
}
