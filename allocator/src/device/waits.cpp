#include "device/waits.h"

#include <chrono>
#include <thread>

namespace tessalloc {
namespace {

// Even on an idle device, an event takes some microseconds to be seen as finished.
constexpr std::chrono::microseconds kEventLatency{200};

}  // namespace

void gather(Device& device, const Stream* caller, bool urgent) {
  std::unique_lock lock(device.lock);
  device.streams.refresh(caller, urgent);
  lock.unlock();
  const std::vector<Block*> unheld = device.pools.take_unheld();
  lock.lock();
  for (Block* block : unheld) device.ledger.let_go(block);
  device.ledger.recycle_finished(SIZE_MAX);
  device.ledger.arenas.dissolve_empty_slabs();
}

bool is_idle(Device& device) {
  std::unique_lock lock(device.lock);
  const Mark now = device.streams.nobody().mark();
  device.streams.refresh(nullptr, false);
  if (now.finished() || !device.streams.device().all_fenced()) return now.finished();
  lock.unlock();
  if (device.streams.any_busy(device.lock, nullptr)) return false;
  const auto deadline = std::chrono::steady_clock::now() + kEventLatency;
  for (bool last = false; !last; std::this_thread::yield()) {
    last = std::chrono::steady_clock::now() >= deadline;
    const std::lock_guard polling(device.lock);
    device.streams.device().poll();
    if (now.finished()) return true;
  }
  return false;
}

bool wait_for_oldest_fence(Device& device) {
  std::unique_lock lock(device.lock);
  auto fence = device.streams.device().oldest_fence();
  const auto recorded = device.ledger.deferred.oldest_fence();
  if (recorded && (!fence || recorded->freed <= fence->tick)) fence = recorded->fence;
  if (!fence) return false;
  ++device.tallies.host_waits;
  lock.unlock();
  fence->progress->driver().synchronize_event(fence->event);
  lock.lock();
  fence->progress->set_finished(fence->tick);
  return true;
}

void wait_for_all_marks(Device& device, const Stream* caller) {
  std::unique_lock lock(device.lock);
  device.streams.refresh(caller, true);
  device.ledger.recycle_finished(SIZE_MAX);
  std::vector<Progress*> unfinished = device.ledger.deferred.unfinished();
  if (!device.streams.device().all_finished()) unfinished.push_back(&device.streams.device());
  if (unfinished.empty()) return;
  ++device.tallies.host_waits;
  ++device.tallies.device_syncs;
  lock.unlock();
  device.streams.wait_for(unfinished, device.lock, caller);
}

}  // namespace tessalloc
