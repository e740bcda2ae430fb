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

typedef struct tessalloc_call_cost {
  double seconds; /* for each handle, where a call takes a range of them */
  double seconds_per_byte;
} tessalloc_call_cost;

/* The figures of a cost file. docs/simulator.md describes them. */
typedef struct tessalloc_replay_costs {
  tessalloc_call_cost create, map, set_access, unmap, release, reserve, get_info;
  tessalloc_call_cost allocate_plain, free_plain, create_on_host, release_on_host;
  double record_event_seconds, query_event_seconds;
  double launch_seconds; /* on the host, with the operator's dispatch */
  double shortest_kernel_seconds;
  double kernel_seconds_per_byte, bus_seconds_per_byte;
  uint64_t queue_depth;
} tessalloc_replay_costs;

typedef struct tessalloc_replay_time {
  double seconds;          /* until the host and the device are both done */
  double seconds_in_calls; /* the host's, in the driver's memory calls and the waits inside them */
} tessalloc_replay_time;

typedef struct tessalloc_replay_times {
  tessalloc_replay_time usual;
  tessalloc_replay_time pessimistic; /* every cuMemUnmap and cuMemSetAccess waits for the device */
} tessalloc_replay_times;

/* As tessalloc_replay_watched, and also keeps modelled time, in which each allocation stands for
 * one kernel. The costs change no decision. `times` is filled whenever `stats` is. */
TESSALLOC_API tessalloc_status tessalloc_replay_timed(const tessalloc_event* events, size_t count,
                                                      const char* settings, size_t capacity,
                                                      size_t pending_steps,
                                                      const tessalloc_replay_watcher* watcher,
                                                      const tessalloc_replay_costs* costs,
                                                      tessalloc_replay_times* times, size_t* served,
                                                      tessalloc_stats* stats, size_t stats_size);

#ifdef __cplusplus
}
#endif

#endif /* TESSALLOC_REPLAY_H_ */
