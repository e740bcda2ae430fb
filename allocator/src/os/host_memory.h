#pragma once

#include <cstddef>
#include <string>

#include "tessalloc/host.h"

namespace tessalloc::os {

// How much more this process may lock into RAM, and stay clear of the machine's limit and of those
// of its control groups. `root` is where Linux's /proc and /sys are.
size_t host_memory_to_spare(const std::string& root = "");

// The same for memory that must come from one NUMA node: the lesser of that and of what the node
// can spare. A node that is missing, has no memory, or is the machine's only one adds no limit.
size_t host_memory_to_spare(int node, const std::string& root = "");

// While one lives, this thread's new pages come from that NUMA node as far as it has any. A policy
// that the program has set stays.
class NodePreference {
 public:
  explicit NodePreference(int node);
  ~NodePreference();
  NodePreference(const NodePreference&) = delete;
  NodePreference& operator=(const NodePreference&) = delete;

 private:
  bool is_set_ = false;
};

tessalloc_host_memory host_memory(const std::string& root = "");

}  // namespace tessalloc::os
