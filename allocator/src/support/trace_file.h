// Finds a name for a trace under which nothing is lost. docs/out-of-memory.md has the rules, and
// the Python package's _outputs.py follows them for the other files.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

#include "support/warning.h"

namespace tessalloc {

struct TraceHeader {
  std::array<char, 8> magic = {'\x89', 'T', 'E', 'S', 'S', 'T', 'R', 'C'};
  uint64_t version = 1;
  uint64_t run = 0;
  uint64_t device_bytes = 0;
};

// Locked for as long as it is open.
class TraceFile {
 public:
  TraceFile() = default;
  ~TraceFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;

  int descriptor() const { return descriptor_; }
  const std::string& path() const { return path_; }

  // Leaves a file that holds only `header`, or throws std::runtime_error.
  void create(const std::string& asked_for, const TraceHeader& header) {
    const std::string rank = rank_in_environment();
    const std::string first = rank.empty() ? asked_for : with_infix(asked_for, "rank" + rank);
    path_ = first;
    // Numbering would put a file beside /dev/null.
    if (std::filesystem::is_other(asked_for)) throw std::runtime_error("it is no regular file");
    for (size_t number = 2; !claim(header.run); ++number) {
      path_ = with_infix(first, std::to_string(number));
    }
    if (ftruncate(descriptor_, 0) != 0) throw std::system_error(errno, std::generic_category());
    write_at(0, &header, sizeof header);
  }

  void write_at(size_t offset, const void* data, size_t bytes) const {
    const ssize_t written = pwrite(descriptor_, data, bytes, static_cast<off_t>(offset));
    if (written != static_cast<ssize_t>(bytes)) {
      throw std::system_error(written < 0 ? errno : ENOSPC, std::generic_category());
    }
  }

 private:
  static std::string rank_in_environment() {
    for (const std::string name :
         {"RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
      const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe)
      const std::string rank = value ? value : "";
      if (rank.empty() || rank.find_first_not_of("0123456789") != std::string::npos) continue;
      // Slurm calls even a lone batch script task 0.
      return rank == "0" && name != "RANK" ? "" : rank;
    }
    return "";
  }

  static std::string with_infix(const std::string& path, const std::string& infix) {
    std::filesystem::path changed(path);
    return changed.replace_filename(changed.stem().string() + '.' + infix +
                                    changed.extension().string());
  }

  bool claim(uint64_t run) {
    struct stat status = {};
    if (stat(path_.c_str(), &status) == 0 &&
        (!S_ISREG(status.st_mode) || access(path_.c_str(), R_OK | W_OK) != 0)) {
      return pass_over("cannot be written");
    }
    if (descriptor_ >= 0) close(descriptor_);
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
    const bool in_use = flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    TraceHeader found = {{}};
    if (read(descriptor_, &found, sizeof found) == 0) return !in_use;
    if (found.magic != TraceHeader().magic) return pass_over("is no recorded trace");
    if (in_use && found.run != run) return pass_over("is being written by another job");
    return !in_use && (run == 0 || found.run != run);
  }

  bool pass_over(const char* why) const {
    warn(path_ + " " + why + ", so it is kept and the trace gets the next number");
    return false;
  }

  std::string path_;
  int descriptor_ = -1;
};

}  // namespace tessalloc
