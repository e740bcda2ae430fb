#include "support/recorder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "support/units.h"
#include "support/warning.h"

namespace tessalloc {
namespace {

struct Header {
  std::array<char, 8> magic = {'\x89', 'T', 'E', 'S', 'S', 'T', 'R', 'C'};
  uint64_t version = 1;
  uint64_t run = 0;
  uint64_t device_bytes = 0;
};

// Chunks grow with the file, so that a short job leaves little padding.
constexpr size_t kFirstChunk = 256 * kKiB;
constexpr size_t kLargestChunk = 8 * kMiB;

std::string with_infix(const std::string& path, const std::string& infix) {
  std::filesystem::path changed(path);
  return changed.replace_filename(changed.stem().string() + '.' + infix +
                                  changed.extension().string());
}

}  // namespace

Recorder::Recorder(const std::string& path, uint64_t run, size_t device_bytes) {
  const char* rank = std::getenv("RANK");  // NOLINT(concurrency-mt-unsafe)
  const bool ranked = rank && *rank && std::strspn(rank, "0123456789") == std::strlen(rank);
  open_unused(ranked ? with_infix(path, std::string("rank") + rank) : path, run);
  chunk_ = file_ < 0 ? Chunk{nullptr, 0, errno} : map_chunk(0, kFirstChunk);
  if (!chunk_.words) {
    close(file_);
    throw Error(TESSALLOC_HOST_ERROR,
                "cannot record to " + path_ + ": " + std::generic_category().message(chunk_.error));
  }
  Header header;
  header.run = run;
  header.device_bytes = device_bytes;
  std::memcpy(chunk_.words, &header, sizeof header);
  next_ = chunk_.words + sizeof header / sizeof *next_;
  end_ = chunk_.words + chunk_.bytes / sizeof *next_;
  prepare_next({});
}

Recorder::~Recorder() {
  for (const Chunk& chunk : {chunk_, coming_.valid() ? coming_.get() : Chunk{}}) {
    if (chunk.words) munmap(chunk.words, chunk.bytes);
  }
  close(file_);
}

void Recorder::open_unused(const std::string& path, uint64_t run) {
  for (size_t number = 1;; ++number) {
    path_ = number == 1 ? path : with_infix(path, std::to_string(number));
    file_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (file_ < 0) return;
    const bool in_use = flock(file_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    Header found;
    const bool of_this_run = run != 0 && read(file_, &found, sizeof found) > 0 && found.run == run;
    if (!in_use && !of_this_run) break;
    close(file_);
  }
  if (ftruncate(file_, 0) != 0) {
    const int cause = errno;
    close(std::exchange(file_, -1));
    errno = cause;
  }
}

Recorder::Chunk Recorder::map_chunk(size_t offset, size_t bytes) const {
  // Writing to a mapping of a full disk would be SIGBUS.
  const int error = posix_fallocate(file_, static_cast<off_t>(offset), static_cast<off_t>(bytes));
  if (error != 0) return {nullptr, 0, error};
  void* mapped =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, static_cast<off_t>(offset));
  if (mapped == MAP_FAILED) return {nullptr, 0, errno};
  for (size_t at = 0; at < bytes; at += 4 * kKiB) static_cast<volatile char*>(mapped)[at] = 0;
  return {static_cast<uint64_t*>(mapped), bytes};
}

// Page faults cost more than the writing, so another thread takes them in advance.
void Recorder::prepare_next(Chunk finished) {
  file_size_ += chunk_.bytes;
  coming_ =
      std::async(std::launch::async | std::launch::deferred, [this, finished, offset = file_size_] {
        if (finished.words) munmap(finished.words, finished.bytes);
        return map_chunk(offset, std::min(offset, kLargestChunk));
      });
}

void Recorder::advance() {
  if (coming_.valid()) {
    const Chunk fresh = coming_.get();
    if (fresh.words) {
      prepare_next(std::exchange(chunk_, fresh));
      next_ = fresh.words;
      end_ = next_ + fresh.bytes / sizeof *next_;
      return;
    }
    warn("the trace in " + path_ + " ends here: " + std::generic_category().message(fresh.error));
  }
  next_ = &nowhere_;
  end_ = next_ + 1;
}

}  // namespace tessalloc
