#pragma once

#include <cstdint>
#include <string>

#include "device/access.h"
#include "device/inspector.h"
#include "device/pool_calls.h"
#include "device/requests.h"
#include "settings/settings.h"

namespace tessalloc {

// Builds the parts of one device's allocator, and gives each the others that it needs. No part
// knows this class, and a part can use only those that are declared before it.
class Device {
 public:
  Device(int index, Gpu& gpu, const Hooks& hooks, const Settings& settings);

  int index() const { return index_; }
  bool is_paged() const { return traits_.granularity != 0; }

  // Call these two before the first request, if at all.
  void start_trace(const std::string& path, uint64_t run);
  void check_spill() { spill_.check(gpu_.driver, traits_.granularity); }

  void set_limit(size_t bytes) { holdings_.set_limit(bytes); }
  HostBudgets& budgets() { return budgets_; }

  Gpu& gpu() { return gpu_; }
  DeviceWarnings& warnings() { return warnings_; }
  PendingWork& work() { return work_; }
  const Holdings& holdings() const { return holdings_; }
  Release& release() { return release_; }
  JobSteps& steps() { return steps_; }
  SpillPolicy& spill() { return spill_; }
  Offloader& offloader() { return offloader_; }
  Requests& requests() { return requests_; }
  PoolCalls& pools() { return pool_calls_; }
  Access& access() { return access_; }
  Inspector& inspector() { return inspector_; }
  Refusals& refusals() { return refusals_; }
  CycleWatch& cycles() { return cycles_; }

 private:
  // The offloader is the one part that needs a later one, the supplier, which in turn needs it.
  Supplies supplies();

  const int index_;
  Gpu& gpu_;
  const DeviceTraits traits_;

  DeviceLocks locks_;
  DeviceWarnings warnings_;
  Tallies tallies_;
  Journal journal_;
  StreamSet streams_;
  PendingWork work_;
  CommonHeaps heaps_;
  Arenas arenas_;
  Ledger ledger_;

  Holdings holdings_;
  Mapper mapper_;
  PlainSource plain_;
  CommonMemory memory_;
  PoolSet pools_;
  ForeignCaptures foreign_;
  Imports imports_;
  Exports exports_;

  Headroom headroom_;
  Reclaimer reclaimer_;
  PostponedRelease postponed_;
  Release release_;
  HostBudgets budgets_;
  Offloader offloader_;
  JobSteps steps_;
  SpillPolicy spill_;
  Refusals refusals_;
  CycleWatch cycles_;
  Supplier supplier_;

  Requests requests_;
  PoolCalls pool_calls_;
  Access access_;
  Inspector inspector_;
};

}  // namespace tessalloc
