#pragma once

#include "blocks/blocks.h"
#include "device/common_memory.h"
#include "policy/headroom.h"
#include "pools/foreign_captures.h"
#include "settings/host_budgets.h"
#include "sharing/exports.h"
#include "sharing/imports.h"

namespace tessalloc {

// The memory behind one device's blocks, and how much of it may be taken.
struct Backing {
  Backing(Blocks& blocks, const DeviceTraits& traits, const Settings& settings) NO_LOCK_ANALYSIS
      : holdings(blocks.locks.blocks, blocks.gpu.driver, blocks.journal, traits.total_bytes,
                 settings.slack, settings.slack_adapts),
        mapper(blocks.device, blocks.gpu.driver, holdings, blocks.work, blocks.tallies),
        plain(blocks.locks.blocks, blocks.gpu.driver, holdings, blocks.work, blocks.tallies),
        common(blocks, mapper, holdings, plain, traits.granularity, settings.page_size),
        pools({blocks.locks.blocks, blocks.journal, holdings, mapper, plain, traits.granularity},
              blocks.streams),
        foreign(blocks.locks, pools),
        imports(blocks.gpu.driver, mapper, blocks.work),
        exports(blocks.gpu.driver),
        headroom(settings, traits.total_bytes),
        budgets(settings) {}

  Holdings holdings;
  Mapper mapper;
  PlainSource plain;
  CommonMemory common;
  PoolSet pools;
  ForeignCaptures foreign;
  Imports imports;
  Exports exports;
  Headroom headroom;
  HostBudgets budgets;
};

}  // namespace tessalloc
