#include "graph_pools.h"

#include <atomic>

#include "pluggable.h"
#include "pool_routes.h"
#include "torch_abi.h"

namespace tessalloc::pluggable {
namespace {

// Graphs are still destroyed while the process exits, so this never is.
auto* const routes = new PoolRoutes<void*>;  // NOLINT(cert-err58-cpp)
std::atomic<bool> graphs_are_plain{true};

tessalloc_pool to_core(PoolId pool) { return {pool.first, pool.second}; }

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

tessalloc_pool pool_of(tessalloc_stream stream) { return routes->pool_for(stream); }

void begin_allocating_to_pool(void* /*self*/, int8_t device, PoolId pool,
                              std::function<bool(void*)> takes_stream) {
  check(tessalloc_pool_retain(core, device, to_core(pool), nullptr));
  check(tessalloc_pool_set_option(core, device, to_core(pool), TESSALLOC_POOL_PLAIN_FIRST,
                                  graphs_are_plain ? 1 : 0));
  check(tessalloc_pool_open(core, to_core(pool), current_stream(device)));
  routes->add(device, to_core(pool), std::move(takes_stream));
}

void end_allocating_to_pool(void* /*self*/, int8_t device, PoolId pool) {
  if (!routes->remove(device, to_core(pool))) {
    fail(TESSALLOC_INVALID_ARGUMENT, "nothing is being captured into that pool");
  }
  check(tessalloc_pool_close(core, device, to_core(pool)));
}

void release_pool(void* /*self*/, int8_t device, PoolId pool) {
  check(tessalloc_pool_release(core, device, to_core(pool)));
  // A graph that dies in mid-capture leaves a filter that points to it.
  if (routes->any() && !has_user(device, pool)) routes->remove(device, to_core(pool));
}

}  // namespace tessalloc::pluggable

void tessalloc_pluggable_map_graphs() { tessalloc::pluggable::graphs_are_plain = false; }
