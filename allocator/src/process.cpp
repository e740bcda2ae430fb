#include "process.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "allocator.h"
#include "device/release.h"
#include "retry.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// Longer than a step, and far shorter than a collective's timeout.
constexpr std::chrono::seconds kNeighbourPatience{10};

struct Registry {
  std::mutex mutex;
  std::vector<Allocator*> allocators;
};

// Never destroyed, since libraries go on allocating while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

template <class Predicate>
bool any_device(Predicate&& accepts) {
  const std::vector<Allocator*>& all = registry().allocators;
  return std::any_of(all.begin(), all.end(),
                     [&](Allocator* allocator) { return allocator->any_device(accepts); });
}

bool make_room_for_neighbour(int named, size_t bytes) noexcept {
  if (Inside::now()) return false;
  const std::lock_guard lock(registry().mutex);
  try {
    if (named == kCurrentDevice) {
      any_device([&](Device& device) {
        if (device.driver.is_current()) named = device.device;
        return named != kCurrentDevice;
      });
    }
    // A context of the neighbour's own does not say which device it is on: any that is short, then.
    return any_device([&](Device& device) {
      const bool meant = named == kCurrentDevice ? device.driver.available_bytes() < bytes
                                                 : named == device.device;
      return meant && yield_to_neighbour(device, bytes, kNeighbourPatience);
    });
  } catch (const std::exception&) {
    return false;  // the neighbour gets its own error, as it would have without us
  }
}

void attach_to_process() {
  pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                 [] {
                   for (Allocator* allocator : registry().allocators) allocator->abandon_in_child();
                   registry().mutex.unlock();
                 });
  if (void* attach = dlsym(RTLD_DEFAULT, "tessalloc_retry_with")) {
    reinterpret_cast<decltype(&tessalloc_retry_with)>(attach)(&make_room_for_neighbour);
  }
}

}  // namespace

void enlist(Allocator& allocator) {
  static std::once_flag once;
  std::call_once(once, attach_to_process);
  const std::lock_guard lock(registry().mutex);
  registry().allocators.push_back(&allocator);
}

void delist(Allocator& allocator) {
  const std::lock_guard lock(registry().mutex);
  std::vector<Allocator*>& all = registry().allocators;
  all.erase(std::remove(all.begin(), all.end(), &allocator), all.end());
}

}  // namespace tessalloc
