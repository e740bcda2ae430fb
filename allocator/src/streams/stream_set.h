#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "streams/stream.h"
#include "support/spin_lock.h"
#include "tessalloc/tessalloc.h"

namespace tessalloc {

// The marks that a stream has to wait for before it may reuse some memory.
class Prerequisites {
 public:
  explicit Prerequisites(Stream& waiter) : waiter_(waiter) {}

  void add(Mark mark);

  // Queues one wait for each other stream, and returns how many.
  size_t enforce();

 private:
  Stream& waiter_;
  std::vector<Mark> latest_;
};

// The streams that have used one device's memory. Some may belong to other devices.
class StreamSet {
 public:
  Stream& get(Driver& driver, const tessalloc_stream& named) {
    if (!recent_ || recent_key_ != named.handle || &recent_->driver() != &driver) {
      look_up(driver, named.handle);
    }
    if (named.persistent) recent_->set_persistent();
    return *recent_;
  }

  // Learns what has finished, without waiting. `caller` is known to exist. A stream that is far
  // behind gets a new fence only if `urgent`, which bounds the events that a stuck one holds.
  void refresh(Stream* caller, bool urgent);

  bool all_finished() const;

  // These two take `state` themselves, and are not inside it while they call the driver.
  bool any_busy(SpinLock& state, const Stream* caller) const;
  void synchronize(SpinLock& state);

 private:
  void look_up(Driver& driver, StreamHandle handle);

  Stream* recent_ = nullptr;
  StreamHandle recent_key_ = nullptr;
  std::vector<std::unique_ptr<Stream>> streams_;
  std::map<std::pair<Driver*, void*>, Stream*> by_key_;
};

}  // namespace tessalloc
