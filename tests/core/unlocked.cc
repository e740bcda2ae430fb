// scripts/lint confirms that the thread-safety analysis rejects this file.
#include "streams/stream_set.h"

bool is_behind(tessalloc::StreamSet& streams) { return !streams.clock().all_finished(); }
