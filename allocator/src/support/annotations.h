// Clang's thread-safety annotations, which scripts/lint checks. Other compilers ignore them.
#pragma once

#ifdef __clang__
#define TESSALLOC_ANNOTATE(attribute) __attribute__((attribute))
#else
#define TESSALLOC_ANNOTATE(attribute)
#endif

#define CAPABILITY TESSALLOC_ANNOTATE(capability("lock"))
#define SCOPED_CAPABILITY TESSALLOC_ANNOTATE(scoped_lockable)
#define GUARDED_BY(lock) TESSALLOC_ANNOTATE(guarded_by(lock))
#define REQUIRES(...) TESSALLOC_ANNOTATE(requires_capability(__VA_ARGS__))
#define EXCLUDES(...) TESSALLOC_ANNOTATE(locks_excluded(__VA_ARGS__))
#define ACQUIRE(...) TESSALLOC_ANNOTATE(acquire_capability(__VA_ARGS__))
#define RELEASE(...) TESSALLOC_ANNOTATE(release_capability(__VA_ARGS__))
// For the guards themselves, and for templates that only call the function that they are given.
#define NO_LOCK_ANALYSIS TESSALLOC_ANNOTATE(no_thread_safety_analysis)
