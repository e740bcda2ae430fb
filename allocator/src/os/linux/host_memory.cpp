#include "os/host_memory.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "os/host_margin.h"
#include "support/units.h"

namespace tessalloc::os {
namespace {

// After a key at the start of a line, or with no key at the start of the file. "max" is no number.
std::optional<size_t> number_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    size_t number = 0;
    if (line.rfind(key, 0) == 0 && std::istringstream(line.substr(key.size())) >> number)
      return number;
  }
  return std::nullopt;
}

size_t meminfo(const std::string& root, const char* key) {
  return number_in(root + "/proc/meminfo", key).value_or(0) * kKiB;
}

struct CgroupFiles {
  const char *mount, *limit, *usage, *statistics_prefix;
};

struct Cgroup {
  size_t limit, used, cache;
};

// Note [Reclaimable memory]
// Before the kernel kills for a limit, it takes back both lists of file pages and shrinks its
// caches of directory entries and inodes. MemAvailable counts the same three. A dataset that is
// read in every epoch is on the active list. Shared memory and locked pages are on neither list.
// The first version of cgroups does not say which kernel memory is reclaimable, so there all of it
// counts as used.
constexpr std::array kReclaimableInCgroup = {"inactive_file ", "active_file ", "slab_reclaimable "};
constexpr std::array kAvailableInNode = {
    "MemFree:", "Inactive(file):", "Active(file):", "SReclaimable:"};

void add_cgroups(const std::string& root, std::string group, const CgroupFiles& files,
                 std::vector<Cgroup>& found) {
  const std::string mount = root + files.mount;
  // Every ancestor counts. In a container the group's own folder is the mount itself.
  for (;; group.erase(group.rfind('/'))) {
    const std::string folder = mount + group + '/';
    // The first version of cgroups writes "no limit" as a huge number.
    if (const auto limit = number_in(folder + files.limit); limit && *limit < kLargestSize) {
      size_t cache = 0;
      for (const std::string key : kReclaimableInCgroup)
        cache += number_in(folder + "memory.stat", files.statistics_prefix + key).value_or(0);
      const size_t usage = number_in(folder + files.usage).value_or(0);
      found.push_back({*limit, saturating_sub(usage, cache), cache});
    }
    if (group.find('/') == std::string::npos) return;
  }
}

std::vector<Cgroup> limited_cgroups(const std::string& root) {
  std::vector<Cgroup> found;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // ID:CONTROLLERS:PATH
    const size_t path = line.find(':', line.find(':') + 1) + 1;
    if (line.rfind("0::", 0) == 0) {
      for (const char* limit : {"memory.max", "memory.high"}) {
        add_cgroups(root, line.substr(path), {"/sys/fs/cgroup", limit, "memory.current", ""},
                    found);
      }
    } else if (line.find("memory") < path) {
      const CgroupFiles files = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                 "memory.usage_in_bytes", "total_"};
      add_cgroups(root, line.substr(path), files, found);
    }
  }
  return found;
}

// The file holds a list such as "0", "0-1" or "0,8".
bool has_several_nodes(const std::string& folder) {
  std::string nodes;
  std::ifstream(folder + "has_memory") >> nodes;
  return nodes.find_first_of("-,") != std::string::npos;
}

}  // namespace

size_t host_memory_to_spare(const std::string& root) {
  size_t spare = less_margin(meminfo(root, "MemAvailable:"), meminfo(root, "MemTotal:"));
  for (const Cgroup& group : limited_cgroups(root)) {
    spare = std::min(spare, less_margin(saturating_sub(group.limit, group.used), group.limit));
  }
  return spare;
}

size_t host_memory_to_spare(int node, const std::string& root) {
  const size_t spare = host_memory_to_spare(root);
  const std::string folder = root + "/sys/devices/system/node/";
  if (!has_several_nodes(folder)) return spare;
  const std::string path = folder + "node" + std::to_string(node) + "/meminfo";
  const std::string prefix = "Node " + std::to_string(node) + ' ';
  const auto bytes = [&](const char* key) {
    return number_in(path, prefix + key).value_or(0) * kKiB;
  };
  const size_t total = bytes("MemTotal:");
  if (total == 0) return spare;
  size_t available = 0;
  for (const char* key : kAvailableInNode) available += bytes(key);
  return std::min(spare, less_margin(available, total));
}

NodePreference::NodePreference(int node) {
  constexpr int kNodes = 64;
  int policy = MPOL_DEFAULT;
  if (node < 0 || node >= kNodes ||
      syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) != 0) {
    return;
  }
  const uint64_t nodes = uint64_t{1} << node;
  is_set_ =
      policy == MPOL_DEFAULT && syscall(SYS_set_mempolicy, MPOL_PREFERRED, &nodes, kNodes + 1) == 0;
}

NodePreference::~NodePreference() {
  if (is_set_) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

tessalloc_host_memory host_memory(const std::string& root) {
  const size_t total = meminfo(root, "MemTotal:");
  const size_t available = meminfo(root, "MemAvailable:");
  tessalloc_host_memory memory = {};
  memory.machine = {total, saturating_sub(total, available),
                    saturating_sub(available, meminfo(root, "MemFree:"))};
  size_t least_room = total;
  for (const Cgroup& group : limited_cgroups(root)) {
    const size_t room = saturating_sub(group.limit, group.used);
    if (group.limit >= total || room >= least_room) continue;
    least_room = room;
    memory.cgroup = {group.limit, group.used, group.cache};
  }
  return memory;
}

}  // namespace tessalloc::os
