#include "support/recorder.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "support/guarded_mapping.h"
#include "support/trace_file.h"
#include "support/units.h"
#include "support/warning.h"

namespace tessalloc {
namespace {

// Chunks grow with the file, so that a short job leaves little padding.
constexpr size_t kFirstChunk = 256 * kKiB;
constexpr size_t kLargestChunk = 8 * kMiB;
constexpr size_t kBytesBetweenChecks = 4 * kKiB;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

size_t chunk_bytes_at(size_t offset) { return std::clamp(offset, kFirstChunk, kLargestChunk); }

[[noreturn]] void report_interference() {
  throw std::runtime_error("the file was truncated or overwritten");
}

// Takes the disk's room now, while running out of it is still an error code.
void extend(int file, size_t from, size_t to) {
  struct stat status = {};
  if (fstat(file, &status) != 0 || static_cast<size_t>(status.st_size) != from) {
    report_interference();
  }
  rlimit limit = {};
  getrlimit(RLIMIT_FSIZE, &limit);  // going over it would raise SIGXFSZ
  const int error = to > limit.rlim_cur ? EFBIG
                                        : posix_fallocate(file, static_cast<off_t>(from),
                                                          static_cast<off_t>(to - from));
  if (error != 0) throw std::system_error(error, std::generic_category());
}

std::unique_ptr<GuardedMapping> map_chunk(int file, size_t offset) {
  const size_t bytes = chunk_bytes_at(offset);
  extend(file, std::max(offset, sizeof(TraceHeader)), offset + bytes);
  auto chunk = std::make_unique<GuardedMapping>(file, offset, bytes);
  madvise(chunk->address(), bytes, kPopulateWrite);
  return chunk;
}

}  // namespace

Recorder::Recorder(const std::string& path, uint64_t run, size_t device_bytes)
    : file_(std::make_unique<TraceFile>()) {
  TraceHeader header;
  header.run = run;
  header.device_bytes = last_word_ = device_bytes;
  try {
    file_->create(path, header);
    chunk_ = map_chunk(file_->descriptor(), 0);
    next_ = end_ = static_cast<uint64_t*>(chunk_->address()) + sizeof header / sizeof *next_;
    prepare_next(nullptr);
  } catch (const std::runtime_error& error) {
    has_ended_ = true;
    warn("cannot record to " + file_->path() + ", so the job runs without: " + error.what());
  }
}

Recorder::~Recorder() = default;

// Page faults cost more than the writing, so another thread takes them in advance.
void Recorder::prepare_next(std::unique_ptr<GuardedMapping> finished) {
  coming_ = std::async(std::launch::async | std::launch::deferred,
                       [file = file_->descriptor(), old = std::shared_ptr(std::move(finished)),
                        offset = chunk_offset_ + chunk_bytes_at(chunk_offset_)]() mutable {
                         old.reset();
                         return map_chunk(file, offset);
                       });
}

size_t Recorder::offset_of_next() const {
  const auto words = static_cast<size_t>(next_ - static_cast<uint64_t*>(chunk_->address()));
  return chunk_offset_ + words * sizeof *next_;
}

void Recorder::check_and_write(uint64_t word) {
  if (has_ended_) return;
  try {
    const size_t offset = offset_of_next();
    uint64_t in_file = 0;
    const auto last_offset = static_cast<off_t>(offset - sizeof word);
    if (pread(file_->descriptor(), &in_file, sizeof in_file, last_offset) != sizeof in_file ||
        in_file != last_word_) {
      report_interference();
    }
    if (offset == chunk_offset_ + chunk_bytes_at(chunk_offset_)) {
      auto finished = std::exchange(chunk_, coming_.get());
      chunk_offset_ = offset;
      next_ = static_cast<uint64_t*>(chunk_->address());
      prepare_next(std::move(finished));
    }
    last_word_ = word;
    if (GuardedMapping::is_guarded()) {
      end_ = next_ + (kBytesBetweenChecks - offset % kBytesBetweenChecks) / sizeof word;
      *next_++ = word;
    } else {
      file_->write_at(offset, &word, sizeof word);
      end_ = ++next_;
    }
  } catch (const std::runtime_error& error) {
    has_ended_ = true;
    end_ = next_;
    warn("the trace in " + file_->path() + " ends here, and the job goes on: " + error.what());
  }
}

}  // namespace tessalloc
