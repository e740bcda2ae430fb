#include "process.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>
#include <vector>

#include "allocator.h"
#include "os/capture_watch.h"
#include "os/this_process.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// Longer than a step, and far shorter than a collective's timeout.
constexpr std::chrono::seconds kNeighbourPatience{10};

class Registry {
 public:
  // It is never destroyed, since libraries go on allocating while the process exits.
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  void add(Allocator& allocator) {
    const MutexGuard guard(mutex_);
    allocators_.push_back(&allocator);
  }

  void remove(Allocator& allocator) {
    const MutexGuard unvisited(visiting_);
    const MutexGuard guard(mutex_);
    allocators_.erase(std::remove(allocators_.begin(), allocators_.end(), &allocator),
                      allocators_.end());
  }

  bool make_room_for_neighbour(int named, size_t bytes) {
    if (named == kCurrentDevice) {
      any_device([&](Device& device) {
        if (device.gpu().driver.is_current()) named = device.index();
        return named != kCurrentDevice;
      });
    }
    // A context of the neighbour's own does not say which device it is on, so any short one yields.
    return any_device([&](Device& device) {
      const bool meant = named == kCurrentDevice ? device.holdings().free_on_device() < bytes
                                                 : named == device.index();
      return meant && device.release().yield_to_neighbour(bytes, kNeighbourPatience);
    });
  }

  bool is_mapped(Address address) {
    return any_device([&](Device& device) { return device.access().is_mapped(address); });
  }

  void stop_clocks() {
    const MutexGuard guard(mutex_);
    for (Allocator* allocator : allocators_) {
      if (!allocator->is_abandoned()) allocator->clock().stop_at_exit();
    }
  }

  // A fork has to hold the mutex from one handler to the next.
  void before_fork() NO_LOCK_ANALYSIS { mutex_.lock(); }
  void after_fork(bool in_child) NO_LOCK_ANALYSIS {
    if (in_child) {
      new (&visiting_) Mutex;  // the thread that held it is not in the child
      for (Allocator* allocator : allocators_) allocator->abandon_in_child();
    }
    mutex_.unlock();
  }

 private:
  std::vector<Allocator*> listed() {
    const MutexGuard guard(mutex_);
    return allocators_;
  }

  template <class Predicate>
  bool any_device(Predicate&& accepts) {
    const MutexGuard guard(visiting_);
    const std::vector<Allocator*> allocators = listed();
    return std::any_of(allocators.begin(), allocators.end(),
                       [&](Allocator* allocator) { return allocator->any_device(accepts); });
  }

  // Keeps the allocators alive during a visit, which may wait for the device. It is taken before
  // `mutex_`, and a fork does not take it.
  Mutex visiting_;
  Mutex mutex_;
  std::vector<Allocator*> allocators_ GUARDED_BY(mutex_);
};

void explain_ipc(void* address) noexcept {
  static std::atomic<bool> has_said{false};
  succeeds([&] {
    if (Inside::now() || has_said) return;
    if (!Registry::instance().is_mapped(reinterpret_cast<Address>(address))) return;
    has_said = true;
    warn(
        "cudaIpcGetMemHandle has failed because that memory is mapped with cuMemMap, as under "
        "expandable_segments:True. Allocate the tensor in a torch.cuda.MemPool, or set "
        "TESSALLOC_CONF=segments:plain.");
  });
}

void attach_to_process() {
  os::call_at_fork([] { Registry::instance().before_fork(); },
                   [] { Registry::instance().after_fork(false); },
                   [] { Registry::instance().after_fork(true); });
  os::serve_wrappers(&make_room_for_neighbour, &explain_ipc);
}

}  // namespace

void enlist(Allocator& allocator) {
  static std::once_flag once;
  std::call_once(once, attach_to_process);
  Registry::instance().add(allocator);
}

void delist(Allocator& allocator) { Registry::instance().remove(allocator); }

bool make_room_for_neighbour(int named, size_t bytes) noexcept {
  try {
    return !Inside::now() && Registry::instance().make_room_for_neighbour(named, bytes);
  } catch (const std::exception&) {
    return false;  // the neighbour gets its own error, as it would have without us
  }
}

void stop_clocks_at_exit() {
  static std::once_flag once;
  std::call_once(
      once, [] { static_cast<void>(std::atexit([] { Registry::instance().stop_clocks(); })); });
}

}  // namespace tessalloc
