#include "support/host_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>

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

struct CgroupFiles {
  const char *mount, *limit, *usage, *reclaimable;
};

size_t spare_in_cgroups(const std::string& root, std::string group, const CgroupFiles& files) {
  size_t spare = std::numeric_limits<size_t>::max();
  const std::string mount = root + files.mount;
  // Every ancestor counts. In a container the group's own folder is the mount itself.
  for (;; group.erase(group.rfind('/'))) {
    const std::string folder = mount + group + '/';
    if (const auto limit = number_in(folder + files.limit)) {
      const size_t used =
          saturating_sub(number_in(folder + files.usage).value_or(0),
                         number_in(folder + "memory.stat", files.reclaimable).value_or(0));
      spare = std::min(spare, less_margin(saturating_sub(*limit, used), *limit));
    }
    if (group.find('/') == std::string::npos) return spare;
  }
}

}  // namespace

size_t host_memory_to_spare(const std::string& root) {
  const auto meminfo = [&](const char* key) {
    return number_in(root + "/proc/meminfo", key).value_or(0) * kKiB;
  };
  size_t spare = less_margin(meminfo("MemAvailable:"), meminfo("MemTotal:"));
  const auto obey = [&](const std::string& group, const CgroupFiles& files) {
    spare = std::min(spare, spare_in_cgroups(root, group, files));
  };
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // ID:CONTROLLERS:PATH
    const size_t path = line.find(':', line.find(':') + 1) + 1;
    if (line.rfind("0::", 0) == 0) {
      for (const char* limit : {"memory.max", "memory.high"}) {
        obey(line.substr(path), {"/sys/fs/cgroup", limit, "memory.current", "inactive_file "});
      }
    } else if (line.find("memory") < path) {
      obey(line.substr(path), {"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                               "memory.usage_in_bytes", "total_inactive_file "});
    }
  }
  return spare;
}

}  // namespace tessalloc
