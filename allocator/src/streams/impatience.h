// Note [Impatience]
// A pipeline may post a receive whose sender waits for this rank to go on. Where the host waits for
// all of the device's work only because it offloads, it must therefore be able to give up. Nothing
// tells such a receive from a slow rank, so it gives up late, and for ways that still finish.
#pragma once

#include "support/error.h"

namespace tessalloc {

// While one that `is_on` lives, this thread's waits for the device have a time limit.
class Impatience {
 public:
  explicit Impatience(bool is_on = true) : earlier_(current()) { current() = earlier_ || is_on; }
  ~Impatience() { current() = earlier_; }
  Impatience(const Impatience&) = delete;
  Impatience& operator=(const Impatience&) = delete;

  static bool now() { return current(); }

 private:
  static bool& current() {
    thread_local bool is_on = false;
    return is_on;
  }

  bool earlier_;
};

class StuckDevice : public Error {
 public:
  StuckDevice()
      : Error(TESSALLOC_OUT_OF_MEMORY,
              "the GPU's pending work did not end within a third of the setting `stall`, as behind "
              "a receive whose sender waits for this rank") {}
};

}  // namespace tessalloc
