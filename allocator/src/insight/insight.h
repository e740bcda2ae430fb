#pragma once

#include "insight/cycle_watch.h"
#include "insight/refusal_log.h"

namespace tessalloc {

// The observers of one device. No placement or release depends on them.
struct Insight {
  Insight(Blocks& blocks, const Holdings& holdings)
      : warnings(blocks.device),
        recorder(blocks),
        history(blocks, warnings),
        refusals(blocks, recorder, history),
        cycles(blocks, holdings, warnings) {}

  DeviceWarnings warnings;
  Recorder recorder;
  JobHistory history;
  RefusalLog refusals;
  CycleWatch cycles;
};

}  // namespace tessalloc
