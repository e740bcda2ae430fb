// Note [Collecting cycles]
// Dead reference cycles may hold memory that a job lacks, since Python's collector counts objects
// and not bytes. A collection runs the program's finalisers, which may be bound to their thread. So
// only the main thread collects, and it runs no bytecode of ours that could take a signal's
// exception. A job pays for a collection out of a small share of its time, unless it was needed.
#pragma once

#include <functional>

#include "tessalloc/origins.h"

namespace tessalloc {

// Returns false, and does nothing, on another thread, past the budget, or if the GIL is not to be
// had soon. `was_needed` is asked afterwards. The caller holds no lock of ours.
bool collect_cycles(const tessalloc_interpreter& python, const std::function<bool()>& was_needed);

}  // namespace tessalloc
