#include "blocks/ledger.h"

namespace tessalloc {

void Ledger::report(tessalloc_action action, const Block& block) const {
  journal_.report(action, block.address, block.requested, block.mark.stream,
                  segment_of(block).owner->pool());
}

void Ledger::read(tessalloc_stats& out) const {
  allocated_blocks_.read(out.allocated_blocks);
  allocated_bytes_.read(out.allocated_bytes);
  active_blocks_.read(out.active_blocks);
  active_bytes_.read(out.active_bytes);
  requested_bytes_.read(out.requested_bytes);
}

}  // namespace tessalloc
