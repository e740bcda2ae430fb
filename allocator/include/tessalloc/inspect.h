/* What the allocator holds, and what it does as it happens. Structs are only ever appended to. */
#ifndef TESSALLOC_INSPECT_H_
#define TESSALLOC_INSPECT_H_

#include "tessalloc/pools.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tessalloc_block_state {
  TESSALLOC_BLOCK_FREE = 0,
  TESSALLOC_BLOCK_LIVE = 1,
  TESSALLOC_BLOCK_AWAITED = 2 /* freed, but kept for another stream or for a graph */
} tessalloc_block_state;

typedef struct tessalloc_block_info {
  void* address;
  size_t bytes, requested_bytes;
  void* stream; /* NULL for a free block */
  tessalloc_block_state state;
} tessalloc_block_info;

/* A plain segment, or an unbroken run of mapped addresses. */
typedef struct tessalloc_segment_info {
  void* address; /* NULL for the one that stands for idle pages with no address at present */
  size_t bytes;
  void* stream; /* NULL outside pools, where all streams share a segment */
  tessalloc_pool pool;
  int64_t serial; /* rises in the order in which the device's segments were made */
  int device;
  int small;  /* meant for blocks of at most 1 MiB */
  int mapped; /* 0 for memory from cuMemAlloc or from a pool's source */
} tessalloc_segment_info;

typedef struct tessalloc_snapshot_visitor {
  void (*segment)(void* context, const tessalloc_segment_info* segment);
  /* After each segment come the blocks that tile it. Adjacent free ones are joined. */
  void (*block)(void* context, const tessalloc_block_info* block);
  void* context;
} tessalloc_snapshot_visitor;

/* Visits the segments of a pool by address, or with {0, 0} all of the device's, whose sizes add up
 * to its reserved and spilled bytes. They are as they were at one moment, and no lock is held
 * meanwhile. */
TESSALLOC_API tessalloc_status tessalloc_snapshot(tessalloc_allocator* allocator, int device,
                                                  tessalloc_pool pool,
                                                  const tessalloc_snapshot_visitor* visitor);

typedef struct tessalloc_location {
  size_t bytes, requested_bytes;
  /* The allocation that holds the block, as cuIpcGetMemHandle wants it. NULL for mapped memory. */
  void* plain_base;
  size_t plain_bytes;
  void* stream;
  tessalloc_pool pool;
  int device;
} tessalloc_location;

/* Describes the live block that starts at `pointer`. */
TESSALLOC_API tessalloc_status tessalloc_locate(tessalloc_allocator* allocator, void* pointer,
                                                tessalloc_location* out, size_t out_size);

typedef enum tessalloc_action {
  TESSALLOC_ALLOCATED = 0,
  TESSALLOC_FREE_REQUESTED = 1,
  TESSALLOC_FREE_COMPLETED = 2,
  TESSALLOC_SEGMENT_ALLOCATED = 3,
  TESSALLOC_SEGMENT_FREED = 4, /* told before it happens */
  TESSALLOC_SEGMENT_MAPPED = 5,
  TESSALLOC_SEGMENT_UNMAPPED = 6 /* told before the pages serve another address or go back */
} tessalloc_action;

typedef struct tessalloc_change {
  tessalloc_action action;
  int device;
  void* address;
  size_t bytes; /* of a block, as requested */
  void* stream;
  tessalloc_pool pool;
} tessalloc_change;

/* Any function may be NULL. */
typedef struct tessalloc_hooks {
  /* Told of each change in order, by the thread that makes it, inside the device's lock. It must
   * not call Tessalloc. */
  void (*observe)(void* context, const tessalloc_change* change);
  /* Called when a request misses the cache, outside every lock. It may free blocks. */
  void (*collect)(void* context);
  /* Asked before a request spills, by its thread. It must not call Tessalloc. 0 refuses the
   * request, as suits a workspace that its caller can do without. */
  int (*may_spill)(void* context);
  void* context;
} tessalloc_hooks;

/* Replaces the hooks, for all devices. Calls of the old ones may still be under way on return. */
TESSALLOC_API tessalloc_status tessalloc_set_hooks(tessalloc_allocator* allocator,
                                                   const tessalloc_hooks* hooks);

#ifdef __cplusplus
}
#endif

#endif /* TESSALLOC_INSPECT_H_ */
