#pragma once

#include <functional>

#include "support/units.h"

namespace tessalloc::os {

// Whether a word of the process's private, writable memory may be one that `matches`, which only
// those from `lowest` to `highest` do. It leaves out this library, this thread's stack, and the
// libraries with `skipped` in their file's name. A process too large to search counts as having
// one.
bool may_hold_word(const std::function<bool(Address)>& matches, Address lowest, Address highest,
                   const char* skipped);

}  // namespace tessalloc::os
