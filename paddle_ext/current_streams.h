// Note [Paddle's streams]
// `stream_guard` changes the stream that kernels run on, but in Paddle 2 not the allocator, and a
// script has no record_stream. Paddle gets by because it never unmaps under pending work: cudaFree
// waits for the whole device. So the core is told the stream that is really current, and a block
// that lived through a change counts as used by every stream that has been current.
//
// A script's streams may be destroyed before that block is freed. So as each stops being current, a
// stream of our own, the trailer, is made to wait for it, and stands in for it from then on.
#pragma once

#include "tessalloc/tessalloc.h"

namespace tessalloc::paddle_ext {

// Where a block will be used that comes from Paddle's allocator for `allocators_stream`.
tessalloc_stream stream_in_use(int device, void* allocators_stream);

void note_allocation(void* block, tessalloc_stream stream);

// To be called just before the block is freed.
void record_streams(int device, void* block);

}  // namespace tessalloc::paddle_ext
