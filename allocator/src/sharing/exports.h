#pragma once

#include <map>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "driver/driver.h"
#include "sharing/protocol.h"
#include "support/mutex.h"

namespace tessalloc {

// One device's tickets, and the thread that serves them. See Note [Tickets].
// It has a lock of its own, so that an importer never waits for this process's device.
class Exports {
 public:
  explicit Exports(Driver& driver) : driver_(driver) {}
  ~Exports();
  Exports(const Exports&) = delete;
  Exports& operator=(const Exports&) = delete;

  // Blocks on the same pages share a ticket, so that an importer maps them once.
  Ticket add(Address block, const std::vector<Extent>& pages);
  void remove(Address block);

  // In the child of a fork, where the socket would take calls that nobody answers.
  void stop_listening() { listener_ = os::Descriptor(); }

 private:
  using Run = std::pair<Address, Address>;
  struct Entry {
    std::vector<Extent> pages;
    size_t blocks = 0;
  };

  void start_server() REQUIRES(mutex_);
  void serve();
  void answer(const os::Descriptor& connection);
  std::vector<os::Descriptor> export_pages(const PageRequest& request, PageReply& reply);

  Driver& driver_;
  Mutex mutex_;
  std::map<Nonce, Entry> by_secret_ GUARDED_BY(mutex_);
  std::map<Run, Nonce> by_run_ GUARDED_BY(mutex_);
  std::map<Address, Run> by_block_ GUARDED_BY(mutex_);
  Nonce name_ GUARDED_BY(mutex_) = {};
  // These two are set before the server starts.
  os::Descriptor listener_;
  std::optional<os::StopSignal> stop_;
  std::thread server_ GUARDED_BY(mutex_);
};

}  // namespace tessalloc
