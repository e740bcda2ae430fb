#include "os/linux/memory_search.h"

#include <link.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace tessalloc::os {
namespace {

constexpr size_t kMostSearched = 4 * kGiB;
constexpr size_t kLargestHeap = 256 * kGiB;  // a sanitizer's shadow is larger

struct Stretch {
  Address begin = 0, end = 0;
  bool holds(Address address) const { return begin <= address && address < end; }
};

std::vector<Stretch> writable_mappings() {
  std::vector<Stretch> found;
  std::ifstream maps("/proc/self/maps");
  for (std::string line, rights; std::getline(maps, line);) {
    Stretch each;
    char dash = 0;
    std::istringstream(line) >> std::hex >> each.begin >> dash >> each.end >> rights;
    const bool is_devices = line.find(" /dev/") != std::string::npos;
    if (rights == "rw-p" && !is_devices && each.end - each.begin < kLargestHeap) {
      found.push_back(each);
    }
  }
  return found;
}

std::vector<Stretch> segments_of(const char* name) {
  struct Search {
    const char* name;
    std::vector<Stretch> found;
  } search{name, {}};
  const auto visit = [](dl_phdr_info* info, size_t, void* context) {
    std::vector<Stretch> own;
    for (const Elf64_Phdr* at = info->dlpi_phdr; at < info->dlpi_phdr + info->dlpi_phnum; ++at) {
      const Address begin = info->dlpi_addr + at->p_vaddr;
      if (at->p_type == PT_LOAD) own.push_back({begin, begin + at->p_memsz});
    }
    auto& [wanted, found] = *static_cast<Search*>(context);
    const char* slash = std::strrchr(info->dlpi_name, '/');
    const bool is_this = std::any_of(own.begin(), own.end(), [](const Stretch& each) {
      return each.holds(reinterpret_cast<Address>(&segments_of));
    });
    if (is_this || std::strstr(slash ? slash : info->dlpi_name, wanted)) {
      found.insert(found.end(), own.begin(), own.end());
    }
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

// The runs of pages that are in RAM, each of at most `longest` bytes.
std::vector<Stretch> touched_in(Stretch mapping, size_t longest) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  std::vector<unsigned char> is_resident((mapping.end - mapping.begin) / page, 1);
  mincore(reinterpret_cast<void*>(mapping.begin), mapping.end - mapping.begin, is_resident.data());
  std::vector<Stretch> runs;
  for (size_t i = 0; i < is_resident.size(); ++i) {
    const Address at = mapping.begin + i * page;
    if (is_resident[i] % 2 == 0) continue;
    if (runs.empty() || runs.back().end != at || at - runs.back().begin >= longest) {
      runs.push_back({at, at});
    }
    runs.back().end += page;
  }
  return runs;
}

}  // namespace

bool may_hold_word(const std::function<bool(Address)>& matches, Address lowest, Address highest,
                   const char* skipped) {
  const std::vector<Stretch> left_out = segments_of(skipped);
  const auto is_left_out = [&](Address at) {
    return std::any_of(left_out.begin(), left_out.end(), [&](auto each) { return each.holds(at); });
  };
  const std::vector<Stretch> mappings = writable_mappings();
  std::vector<Address> words(kMiB / sizeof(Address));
  const auto buffer = reinterpret_cast<Address>(words.data());
  size_t searched = 0;
  for (const Stretch& mapping : mappings) {
    if (mapping.holds(reinterpret_cast<Address>(__builtin_frame_address(0)))) continue;
    for (const Stretch& run : touched_in(mapping, kMiB)) {
      // This fails, rather than faults, if another thread has unmapped the run.
      const iovec local{words.data(), run.end - run.begin};
      const iovec remote{reinterpret_cast<void*>(run.begin), local.iov_len};
      const ssize_t got = process_vm_readv(getpid(), &local, 1, &remote, 1, 0);
      if ((got < 0 && errno != EFAULT) || (searched += local.iov_len) > kMostSearched) return true;
      for (size_t i = 0; got > 0 && i < static_cast<size_t>(got) / sizeof(Address); ++i) {
        if (words[i] - lowest > highest - lowest) continue;
        const Address at = run.begin + i * sizeof(Address);
        if (matches(words[i]) && !is_left_out(at) && at - buffer >= kMiB) return true;
        words[i] = 0;  // or a later run could find this copy
      }
    }
  }
  return mappings.empty();
}

}  // namespace tessalloc::os
