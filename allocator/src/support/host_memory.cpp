#include "support/host_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "support/units.h"

namespace tessalloc {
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

// Loader workers and the page cache need their share too.
size_t less_margin(size_t available, size_t limit) {
  return saturating_sub(available, std::clamp(limit / 10, 128 * kMiB, 8 * kGiB));
}

size_t meminfo(const std::string& root, const char* key) {
  return number_in(root + "/proc/meminfo", key).value_or(0) * kKiB;
}

struct CgroupFiles {
  const char *mount, *limit, *usage, *statistics_prefix;
};

struct Cgroup {
  size_t limit, usage, inactive_cache, active_cache;
};

void add_cgroups(const std::string& root, std::string group, const CgroupFiles& files,
                 std::vector<Cgroup>& found) {
  const std::string mount = root + files.mount;
  // Every ancestor counts. In a container the group's own folder is the mount itself.
  for (;; group.erase(group.rfind('/'))) {
    const std::string folder = mount + group + '/';
    const auto statistic = [&](const std::string& key) {
      return number_in(folder + "memory.stat", files.statistics_prefix + key).value_or(0);
    };
    // The first version of cgroups writes "no limit" as a huge number.
    if (const auto limit = number_in(folder + files.limit); limit && *limit < kLargestSize) {
      found.push_back({*limit, number_in(folder + files.usage).value_or(0),
                       statistic("inactive_file "), statistic("active_file ")});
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

}  // namespace

size_t host_memory_to_spare(const std::string& root) {
  size_t spare = less_margin(meminfo(root, "MemAvailable:"), meminfo(root, "MemTotal:"));
  for (const Cgroup& group : limited_cgroups(root)) {
    const size_t used = saturating_sub(group.usage, group.inactive_cache);
    spare = std::min(spare, less_margin(saturating_sub(group.limit, used), group.limit));
  }
  return spare;
}

tessalloc_host_memory host_memory(const std::string& root) {
  const size_t total = meminfo(root, "MemTotal:");
  const size_t available = meminfo(root, "MemAvailable:");
  tessalloc_host_memory memory = {};
  memory.machine = {total, saturating_sub(total, available),
                    saturating_sub(available, meminfo(root, "MemFree:"))};
  size_t least_room = total;
  for (const Cgroup& group : limited_cgroups(root)) {
    const size_t cache = group.inactive_cache + group.active_cache;
    const size_t used = saturating_sub(group.usage, cache);
    const size_t room = saturating_sub(group.limit, used);
    if (group.limit >= total || room >= least_room) continue;
    least_room = room;
    memory.cgroup = {group.limit, used, cache};
  }
  return memory;
}

}  // namespace tessalloc
