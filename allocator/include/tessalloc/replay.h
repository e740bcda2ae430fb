/* Runs recorded requests through the allocator's own policy, on a model of the driver. */
#ifndef TESSALLOC_REPLAY_H_
#define TESSALLOC_REPLAY_H_

#include "tessalloc/tessalloc.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TESSALLOC_EVENT_ALLOCATE = 0,
  TESSALLOC_EVENT_FREE = 1,
  TESSALLOC_EVENT_RECORD_STREAM = 2,
  TESSALLOC_EVENT_STEP = 3,
  TESSALLOC_EVENT_EVAL = 4,
  TESSALLOC_EVENT_EPOCH = 5,
  TESSALLOC_EVENT_TRAIN = 6 /* ends an evaluation, as a step or an epoch also does */
};

typedef struct tessalloc_event {
  uint64_t kind;
  uint64_t block; /* any number that no other live block has */
  uint64_t bytes;
  uint64_t stream;
} tessalloc_event;

/* Stops at the first request that does not fit, with TESSALLOC_OUT_OF_MEMORY; `served` counts the
 * events before it, and `stats` is filled either way. Work stays pending on the model until
 * `pending_steps` further steps have ended; with 0, streams are always idle. */
TESSALLOC_API tessalloc_status tessalloc_replay(const tessalloc_event* events, size_t count,
                                                const char* settings, size_t capacity,
                                                size_t pending_steps, size_t* served,
                                                tessalloc_stats* stats, size_t stats_size);

typedef struct tessalloc_replay_watcher {
  /* Called after every `interval` events and after the last, with the events served so far and the
   * most bytes reserved and spilled since the previous call. Non-zero stops the replay there. */
  int (*progress)(void* context, size_t served, size_t reserved, size_t spilled);
  /* Gets each warning in place of stderr. Either function may be NULL. */
  void (*warning)(void* context, const char* text);
  void* context;
  size_t interval;
} tessalloc_replay_watcher;

/* As tessalloc_replay. */
TESSALLOC_API tessalloc_status tessalloc_replay_watched(const tessalloc_event* events, size_t count,
                                                        const char* settings, size_t capacity,
                                                        size_t pending_steps,
                                                        const tessalloc_replay_watcher* watcher,
                                                        size_t* served, tessalloc_stats* stats,
                                                        size_t stats_size);

#ifdef __cplusplus
}
#endif

#endif /* TESSALLOC_REPLAY_H_ */
