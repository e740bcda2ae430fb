#pragma once

namespace tessalloc {

// Marks a thread as inside the allocator while it may call the driver or someone's hook. If memory
// is then refused to it, it must not come back in for more: it holds the locks already.
class Inside {
 public:
  Inside() { ++depth(); }
  ~Inside() { --depth(); }
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;

  static bool now() { return depth() > 0; }

 private:
  static int& depth() {
    thread_local int count = 0;
    return count;
  }
};

}  // namespace tessalloc
