/* Memory that other processes and network cards use. */
#ifndef TESSALLOC_SHARING_H_
#define TESSALLOC_SHARING_H_

#include "tessalloc/tessalloc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Opens some pages to processes of the same user. It may be copied to them by any means. */
typedef struct tessalloc_ticket {
  unsigned char bytes[48];
} tessalloc_ticket;

/* A ticket for the pages under a live block, which lies `offset` bytes into them. It is valid until
 * the block is freed, which must wait until importers have closed it. Plain memory gives
 * TESSALLOC_UNSUPPORTED: share that with cuIpcGetMemHandle (see tessalloc_locate). */
TESSALLOC_API tessalloc_status tessalloc_export(tessalloc_allocator* allocator, void* pointer,
                                                tessalloc_ticket* ticket, size_t* offset);

/* Non-zero if the bytes have the form of a ticket. */
TESSALLOC_API int tessalloc_is_ticket(const void* bytes, size_t size);

/* Maps the ticket's pages for `device` and its peers. The exporter must be running. Importing a
 * ticket that is open gives the same address, and each import needs its own close. */
TESSALLOC_API tessalloc_status tessalloc_import(tessalloc_allocator* allocator, int device,
                                                const tessalloc_ticket* ticket, void** base);

/* The last close waits for the device, or during a capture is put off until a later one. */
TESSALLOC_API tessalloc_status tessalloc_close_import(tessalloc_allocator* allocator, int device,
                                                      void* base);

/* For a library that registers whole segments, and hears only of plain ones coming and going.
 * Mapped memory stays where it is from now on, and all growth is by plain segments. */
TESSALLOC_API tessalloc_status tessalloc_stop_remapping(tessalloc_allocator* allocator);

#ifdef __cplusplus
}
#endif

#endif /* TESSALLOC_SHARING_H_ */
