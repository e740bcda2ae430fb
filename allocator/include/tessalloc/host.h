/* The host's side: pinned memory, the room that is left, and which parts are turned on. */
#ifndef TESSALLOC_HOST_H_
#define TESSALLOC_HOST_H_

#include "tessalloc/tessalloc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Page-locked memory that every device can reach, aligned to 512 bytes, and to 4096 from 1 MiB.
 * The first call's `device` lends its context to all of them. */
TESSALLOC_API tessalloc_status tessalloc_pinned_allocate(tessalloc_allocator* allocator,
                                                         size_t bytes, int device, void** out);

/* Once freed, the block around `pointer` is not reused until `stream` has done the work that it
 * had by then. `found`, which may be NULL, says whether there is such a block. */
TESSALLOC_API tessalloc_status tessalloc_pinned_record_stream(tessalloc_allocator* allocator,
                                                              void* pointer,
                                                              tessalloc_stream stream, int* found);
TESSALLOC_API tessalloc_status tessalloc_pinned_free(tessalloc_allocator* allocator, void* pointer);
TESSALLOC_API tessalloc_status tessalloc_pinned_empty_cache(tessalloc_allocator* allocator);

typedef struct tessalloc_call_times {
  int64_t count, total, shortest, longest; /* in microseconds */
} tessalloc_call_times;

typedef struct tessalloc_pinned_stats {
  /* A block is active until it may be reused. */
  tessalloc_gauge active_blocks[TESSALLOC_SIZE_RANGES], active_bytes[TESSALLOC_SIZE_RANGES];
  tessalloc_gauge segments[TESSALLOC_SIZE_RANGES], held_bytes[TESSALLOC_SIZE_RANGES];
  tessalloc_call_times pinning, unpinning;
} tessalloc_pinned_stats;

TESSALLOC_API tessalloc_status tessalloc_pinned_get_stats(tessalloc_allocator* allocator,
                                                          tessalloc_pinned_stats* out,
                                                          size_t out_size);
TESSALLOC_API tessalloc_status tessalloc_pinned_reset_peaks(tessalloc_allocator* allocator);
TESSALLOC_API tessalloc_status tessalloc_pinned_reset_totals(tessalloc_allocator* allocator);

/* `used` leaves out `cache`, the page cache that the kernel takes back when it must. */
typedef struct tessalloc_host_limit {
  uint64_t limit, used, cache;
} tessalloc_host_limit;

typedef struct tessalloc_host_memory {
  tessalloc_host_limit machine;
  tessalloc_host_limit cgroup; /* the one with least room; zeros if none is below the machine's */
} tessalloc_host_memory;

TESSALLOC_API tessalloc_status tessalloc_get_host_memory(tessalloc_host_memory* out,
                                                         size_t out_size);

/* When `tessalloc run` prints its closing summary. AUTO means on a terminal. */
typedef enum tessalloc_summary {
  TESSALLOC_SUMMARY_OFF = 0,
  TESSALLOC_SUMMARY_ON = 1,
  TESSALLOC_SUMMARY_AUTO = 2
} tessalloc_summary;

typedef enum tessalloc_jemalloc {
  TESSALLOC_JEMALLOC_OFF = 0,
  TESSALLOC_JEMALLOC_TENSORS = 1,
  TESSALLOC_JEMALLOC_ALL = 2 /* in place of the C library's malloc */
} tessalloc_jemalloc;

/* The settings that a launcher or a framework's adapter acts on; docs/reference.md lists them. */
typedef struct tessalloc_switches {
  int device, jemalloc /* a tessalloc_jemalloc */, pinned, watchdog;
  double stall_seconds;
  uint64_t host_limit; /* 0 for none */
  int summary;         /* a tessalloc_summary */
  int plain_segments;
} tessalloc_switches;

/* From TESSALLOC_CONF, and then `settings`, which may be NULL. */
TESSALLOC_API tessalloc_status tessalloc_read_switches(const char* settings,
                                                       tessalloc_switches* out, size_t out_size);

#ifdef __cplusplus
}
#endif

#endif /* TESSALLOC_HOST_H_ */
