#include "device/device.h"

#include <memory>

namespace tessalloc {

Device::Device(int index, Gpu& gpu, const Hooks& hooks, const Settings& settings)
    : index_(index),
      gpu_(gpu),
      traits_(gpu.driver.traits(!settings.switches.plain_segments)),
      warnings_(index),
      journal_(index, hooks, traits_.total_bytes),
      streams_(gpu),
      work_(locks_.blocks, streams_, tallies_, settings.switches.stall_seconds / 3),
      heaps_{Heap(kSmallHeap, journal_), Heap(kLargeHeap, journal_), Heap(kLoanHeap, journal_)},
      arenas_(heaps_[kSmallHeap]),
      ledger_(journal_, arenas_),
      holdings_(locks_.blocks, gpu.driver, journal_, traits_.total_bytes, settings.slack,
                settings.slack_adapts),
      mapper_(index, gpu.driver, holdings_, work_, tallies_),
      plain_(locks_.blocks, gpu.driver, holdings_, work_, tallies_),
      memory_(locks_.blocks, heaps_, streams_, mapper_, holdings_, tallies_, plain_,
              traits_.granularity, settings.page_size),
      pools_({locks_.blocks, journal_, holdings_, mapper_, plain_, traits_.granularity}, streams_),
      foreign_(locks_, pools_),
      imports_(gpu.driver, mapper_, work_),
      exports_(gpu.driver),
      headroom_(settings, traits_.total_bytes),
      reclaimer_(locks_.blocks, streams_, work_, ledger_, arenas_, pools_, foreign_),
      postponed_(locks_, streams_, work_, ledger_, holdings_, tallies_, memory_, pools_, reclaimer_,
                 headroom_),
      release_(locks_, work_, heaps_, ledger_, holdings_, tallies_, memory_, pools_, imports_,
               reclaimer_, postponed_, headroom_.bytes()),
      budgets_(settings),
      offloader_({index, gpu, work_, tallies_, budgets_, warnings_, headroom_.bytes(),
                  headroom_.beside_host()},
                 {locks_.blocks, streams_, ledger_, journal_, holdings_, pools_}, supplies()),
      steps_(locks_.blocks, journal_, ledger_, holdings_, pools_, postponed_, warnings_, budgets_,
             offloader_, settings.release),
      spill_(locks_, hooks, work_, holdings_, tallies_, mapper_, memory_, reclaimer_, steps_,
             warnings_, budgets_, headroom_.beside_host()),
      refusals_(index, locks_, gpu.captures, journal_, ledger_, holdings_, tallies_, memory_,
                pools_, steps_, headroom_.beside_host()),
      cycles_(locks_.blocks, gpu.captures, journal_, ledger_, holdings_, warnings_),
      supplier_(locks_, hooks, streams_, work_, heaps_, arenas_, ledger_, holdings_, memory_,
                pools_, reclaimer_, postponed_, release_, spill_, refusals_, offloader_, cycles_,
                budgets_, headroom_),
      requests_(locks_, streams_, heaps_, arenas_, ledger_, holdings_, memory_, pools_, exports_,
                reclaimer_, postponed_, refusals_, supplier_, foreign_),
      pool_calls_(locks_, streams_, pools_, release_),
      access_(locks_, ledger_, mapper_, memory_, exports_, imports_, release_, traits_.exportable),
      inspector_(index, locks_, heaps_, ledger_, holdings_, tallies_, memory_, pools_, steps_,
                 refusals_) {
  tallies_.add(Tallies::kDriverCalls, traits_.trial_calls);
}

Supplies Device::supplies() {
  return {
      [this](tessalloc_pool pool, size_t bytes, Stream& stream, Effort effort) {
        std::string cause;
        return supplier_.attempt(pool, bytes, stream, effort, cause);
      },
      [this](size_t bytes, Stream& stream) { return supplier_.allocate(kNoPool, bytes, stream); }};
}

void Device::start_trace(const std::string& path, uint64_t run) {
  auto writer = std::make_unique<TraceWriter>(path, run, traits_.total_bytes);
  const BlockGuard guard(locks_.blocks);
  journal_.start_trace(std::move(writer));
}

}  // namespace tessalloc
