/* Private pools: memory that is kept apart and stays where it is, for CUDA graphs and for buffers
 * that are registered with a network. A pool's block is freed with tessalloc_free, and is reused
 * only within the pool, by the same stream. */
#ifndef TESSALLOC_SIZE_RANGES_H_
#define TESSALLOC_SIZE_RANGES_H_

#include "tessalloc/tessalloc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The caller's name for a pool of one device. {0, 0} is no pool, and all ones is reserved. */
typedef struct tessalloc_pool {
  uint64_t first, second;
} tessalloc_pool;

/* Where a pool's segments come from, in place of the driver. None of these may allocate from
 * Tessalloc. `allocate` returns NULL if it has no memory; `close`, which may be NULL, comes last.
 */
typedef struct tessalloc_source {
  void* (*allocate)(void* context, size_t bytes);
  void (*free)(void* context, void* pointer);
  void (*close)(void* context);
  void* context;
} tessalloc_source;

typedef enum tessalloc_pool_option {
  TESSALLOC_POOL_PLAIN = 1,      /* grows by cuMemAlloc, not by mapping */
  TESSALLOC_POOL_NO_SPLIT = 2,   /* each block has a plain segment to itself */
  TESSALLOC_POOL_USE_ON_OOM = 4, /* its free blocks are the last resort of other requests */
  /* As TESSALLOC_POOL_PLAIN, until that wastes much or the device has no room for it. */
  TESSALLOC_POOL_PLAIN_FIRST = 8
} tessalloc_pool_option;

/* Adds a user to the pool, which is made first if need be. Only then may `source` be non-NULL. */
TESSALLOC_API tessalloc_status tessalloc_pool_retain(tessalloc_allocator* allocator, int device,
                                                     tessalloc_pool pool,
                                                     const tessalloc_source* source);

/* Once a pool has no user, its idle memory may go back. Its live blocks stay valid. */
TESSALLOC_API tessalloc_status tessalloc_pool_release(tessalloc_allocator* allocator, int device,
                                                      tessalloc_pool pool);

/* Gives back the idle memory of all pools without a user, after waiting for the device. */
TESSALLOC_API tessalloc_status tessalloc_trim_pools(tessalloc_allocator* allocator, int device);

TESSALLOC_API tessalloc_status tessalloc_pool_set_option(tessalloc_allocator* allocator, int device,
                                                         tessalloc_pool pool,
                                                         tessalloc_pool_option option, int on);

/* Bracket the time in which a graph may be captured into the pool, from before the capture begins
 * until after it ends; `stream` is where it would begin. Meanwhile the device is not synchronised
 * unless it is certain that nothing is capturing, and other blocks that a capturing stream lets go
 * of stay untouched for as long as the pool has a user. */
TESSALLOC_API tessalloc_status tessalloc_pool_open(tessalloc_allocator* allocator,
                                                   tessalloc_pool pool, tessalloc_stream stream);
TESSALLOC_API tessalloc_status tessalloc_pool_close(tessalloc_allocator* allocator, int device,
                                                    tessalloc_pool pool);

/* As tessalloc_allocate. With an `address`, the block starts there or the call fails with
 * TESSALLOC_INVALID_ARGUMENT: those bytes must be cached and free. A pool's block then belongs to
 * the stream that had those bytes before. */
TESSALLOC_API tessalloc_status tessalloc_pool_allocate(tessalloc_allocator* allocator,
                                                       tessalloc_pool pool, size_t bytes,
                                                       tessalloc_stream stream, void* address,
                                                       void** out);

typedef struct tessalloc_pool_info {
  tessalloc_pool pool;
  int64_t users;
  tessalloc_gauge reserved_bytes[TESSALLOC_SIZE_RANGES];
} tessalloc_pool_info;

/* Calls `visit` for each pool of the device that has a user, or has yet to be cleared away. */
TESSALLOC_API tessalloc_status tessalloc_list_pools(tessalloc_allocator* allocator, int device,
                                                    void (*visit)(void* context,
                                                                  const tessalloc_pool_info* pool),
                                                    void* context);

#ifdef __cplusplus
}
#endif

#endif /* TESSALLOC_SIZE_RANGES_H_ */
