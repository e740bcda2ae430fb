// Every difference between the supported versions of torch. Virtual functions come and go in the
// middle of the table, so the shim is compiled against the very torch that loads it.
#pragma once

#include <torch/version.h>

// A torch newer than any below is compiled for as the newest, and then tried: see trial.py.
#define TESSALLOC_TORCH (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)

// These two are the ends of the shim's range in versions.txt, and a test holds them to it.
#define TESSALLOC_HAS_SHIM (TESSALLOC_TORCH >= 210)
// Offloading relies on the layout of SavedVariable. A later torch runs without it.
#define TESSALLOC_KNOWS_SAVED_VARIABLE (TESSALLOC_TORCH <= 216)

// For #if around whole functions. The macros below are for a statement or a parameter.
#define TESSALLOC_HAS_CONST_ALLOCATE (TESSALLOC_TORCH < 203)
#define TESSALLOC_HAS_PINNED_GRAPH_POOLS (TESSALLOC_TORCH >= 211)
#define TESSALLOC_HAS_PINNED_HISTORY (TESSALLOC_TORCH >= 214)
#define TESSALLOC_HAS_PINNED_MEM_POOLS (TESSALLOC_TORCH >= 216)
#define TESSALLOC_HAS_CAPTURE_CONTEXT (TESSALLOC_TORCH >= 216)
#define TESSALLOC_HAS_RESTORED_SEGMENTS (TESSALLOC_TORCH >= 216)
#define TESSALLOC_HAS_STREAM_ORDERED_CLONES (TESSALLOC_TORCH >= 216)

// 2.11: snapshots without traces, actions left out of the history, the order of segments, pools
// that own their allocator, and turning use_on_oom off.
#if TESSALLOC_TORCH >= 211
#define TESSALLOC_SINCE_2_11(...) __VA_ARGS__
#define TESSALLOC_BEFORE_2_11(...)
#else
#define TESSALLOC_SINCE_2_11(...)
#define TESSALLOC_BEFORE_2_11(...) __VA_ARGS__
#endif

// 2.12: a live block's stack, and observers of requests over the memory fraction.
#if TESSALLOC_TORCH >= 212
#define TESSALLOC_SINCE_2_12(...) __VA_ARGS__
#else
#define TESSALLOC_SINCE_2_12(...)
#endif

// 2.13: allocation at an address, and each pool's reserved bytes.
#if TESSALLOC_TORCH >= 213
#define TESSALLOC_SINCE_2_13(...) __VA_ARGS__
#else
#define TESSALLOC_SINCE_2_13(...)
#endif

// 2.14: notes on live blocks. Its headers need C++20; see toolchain.py.
#if TESSALLOC_TORCH >= 214
#define TESSALLOC_SINCE_2_14(...) __VA_ARGS__
#else
#define TESSALLOC_SINCE_2_14(...)
#endif

// 2.15 changes nothing. 2.16: lazy clones that are ordered by streams, asking whether a capture is
// under way, segments restored from another process's snapshot, and pools of pinned memory.
#if TESSALLOC_TORCH >= 216
#define TESSALLOC_SINCE_2_16(...) __VA_ARGS__
#else
#define TESSALLOC_SINCE_2_16(...)
#endif
