/* What the allocator is told of a training job, so that it can give back what will not be needed
 * again, warn of a leak and explain a refusal. Each call applies to every device in use. */
#ifndef TESSALLOC_TRAINING_H_
#define TESSALLOC_TRAINING_H_

#include "tessalloc/tessalloc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `epoch_fraction` is how much of the epoch has passed, or 0 if that is unknown. `spilled`, which
 * may be NULL, gets the bytes that still lie on the host. This and the next wait for the device
 * only when they have memory to give back. */
TESSALLOC_API tessalloc_status tessalloc_end_step(tessalloc_allocator* allocator,
                                                  double epoch_fraction, size_t* spilled);
TESSALLOC_API tessalloc_status tessalloc_end_epoch(tessalloc_allocator* allocator);

/* At most 64 characters, of which none is a control character. The first phase is "train". */
TESSALLOC_API tessalloc_status tessalloc_set_phase(tessalloc_allocator* allocator,
                                                   const char* name);

/* Moves spilled blocks to the device, as far as it has room, and keeps their addresses and bytes.
 * That is not atomic. So non-zero `exclusive` promises that no other thread gives any device work
 * until the call returns; without it they stay where they are, and one warning says so. */
TESSALLOC_API tessalloc_status tessalloc_return_spilled(tessalloc_allocator* allocator,
                                                        int exclusive);

/* Writes a trace of each device that is first used from now on; docs/replay.md has the format.
 * With RANK in the environment, ".rankN" goes before the path's extension. A file of the same
 * non-zero `run`, or one that is being written, is kept, and the new one gets a number. */
TESSALLOC_API tessalloc_status tessalloc_record(tessalloc_allocator* allocator, const char* path,
                                                uint64_t run);

#ifdef __cplusplus
}
#endif

#endif /* TESSALLOC_TRAINING_H_ */
