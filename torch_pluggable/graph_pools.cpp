#include "graph_pools.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "pluggable.h"
#include "torch_abi.h"

namespace tessalloc::pluggable {
namespace {

struct Capture {
  int device;
  PoolId pool;
  std::function<bool(void*)> takes_stream;
};

// Graphs are still destroyed while the process exits, so this never is.
struct Captures {
  std::mutex mutex;
  std::list<Capture> newest_first;
};
Captures& captures() {
  static auto* const all = new Captures;
  return *all;
}
std::atomic<bool> is_any_capture{false}, graphs_are_plain{true};

tessalloc_pool to_core(PoolId pool) { return {pool.first, pool.second}; }

// Returns whether there was one.
bool forget_capture(int device, PoolId pool) {
  const std::lock_guard lock(captures().mutex);
  auto& all = captures().newest_first;
  const auto found = std::find_if(all.begin(), all.end(), [&](const Capture& each) {
    return each.device == device && each.pool == pool;
  });
  if (found == all.end()) return false;
  all.erase(found);
  is_any_capture = !all.empty();
  return true;
}

bool has_user(int device, PoolId pool) {
  struct Search {
    PoolId pool;
    bool is_used;
  } search{pool, false};
  const auto visit = [](void* context, const tessalloc_pool_info* each) {
    auto& wanted = *static_cast<Search*>(context);
    wanted.is_used |= PoolId(each->pool.first, each->pool.second) == wanted.pool && each->users > 0;
  };
  check(tessalloc_list_pools(core, device, visit, &search));
  return search.is_used;
}

}  // namespace

tessalloc_pool pool_of(tessalloc_stream stream) {
  if (!is_any_capture.load(std::memory_order_relaxed)) return {};
  const std::lock_guard lock(captures().mutex);
  for (const Capture& each : captures().newest_first) {
    if (each.device == stream.device && each.takes_stream(stream.handle)) return to_core(each.pool);
  }
  return {};
}

void begin_allocating_to_pool(void* /*self*/, int8_t device, PoolId pool,
                              std::function<bool(void*)> takes_stream) {
  check(tessalloc_pool_retain(core, device, to_core(pool), nullptr));
  check(tessalloc_pool_set_option(core, device, to_core(pool), TESSALLOC_POOL_PLAIN_FIRST,
                                  graphs_are_plain ? 1 : 0));
  check(tessalloc_pool_open(core, to_core(pool), current_stream(device)));
  const std::lock_guard lock(captures().mutex);
  captures().newest_first.push_front({device, pool, std::move(takes_stream)});
  is_any_capture = true;
}

void end_allocating_to_pool(void* /*self*/, int8_t device, PoolId pool) {
  if (!forget_capture(device, pool)) {
    fail(TESSALLOC_INVALID_ARGUMENT, "nothing is being captured into that pool");
  }
  check(tessalloc_pool_close(core, device, to_core(pool)));
}

void release_pool(void* /*self*/, int8_t device, PoolId pool) {
  check(tessalloc_pool_release(core, device, to_core(pool)));
  // A graph that dies in mid-capture leaves a filter that points to it.
  if (is_any_capture && !has_user(device, pool)) forget_capture(device, pool);
}

}  // namespace tessalloc::pluggable

void tessalloc_pluggable_map_graphs() { tessalloc::pluggable::graphs_are_plain = false; }
