// Writes a trace straight into a mapped file, so that whatever was written survives the process.
// docs/formats.md has the format.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <string>

#include "trace/trace_file.h"

namespace tessalloc {

namespace os {
class GuardedMapping;
}

// For one thread at a time. Trouble with the file ends the trace with a warning, never the job.
class TraceWriter {
 public:
  enum Kind : uint8_t {
    kAllocate = 1,
    kFree,
    kRecordStream,
    kStep,
    kEval,
    kEpoch,
    kTrain,
    kReserved,
    kSpilled,
    kCapacity,
    kRefusal,
    kOffloaded,
    kOffloadWait,
    kDetail = 15,
  };
  // The tags of kDetail.
  enum Detail : uint8_t {
    kMilliseconds = 1,
    kStackOfBlock,
    kStackOfRefusal,
    kCharacters,
    kEndOfText,
    kEndOfRemark,
  };

  static constexpr size_t kLargestNumber = (size_t{1} << 44) - 1;

  // See tessalloc_record.
  TraceWriter(const std::string& path, uint64_t run, size_t device_bytes);
  ~TraceWriter();
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;

  void write(Kind kind, uint64_t number = 0, uint64_t tag = 0) {
    const uint64_t word = number << 20 | (tag & 0xffff) << 4 | kind;
    // If the last word is gone, the file now holds what someone else has put there.
    if (kind == kStep || next_ == end_ || next_[-1] != last_word_) return check_and_write(word);
    *next_++ = last_word_ = word;
  }

  void write_allocation(size_t bytes, size_t stream) {
    constexpr uint64_t kAllocationsBetweenTimes = 128;
    if (allocations_++ % kAllocationsBetweenTimes == 0) write_time();
    write(kAllocate, bytes, stream);
  }

  void write_time();
  void write_text(Detail end, const std::string& text);

 private:
  // Checks that the file is intact and that the mapping is safe; see Note [Truncated under a
  // mapping]. While it is not, every word comes here and is written by a system call.
  void check_and_write(uint64_t word);
  size_t offset_of_next() const;
  void prepare_next(std::unique_ptr<os::GuardedMapping> finished);

  uint64_t* next_ = nullptr;
  uint64_t* end_ = nullptr;  // where the next check is due
  uint64_t last_word_ = 0;
  uint64_t allocations_ = 0;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  bool has_ended_ = false;
  size_t chunk_offset_ = 0;
  TraceFile trace_;
  std::unique_ptr<os::GuardedMapping> chunk_;
  std::future<std::unique_ptr<os::GuardedMapping>> coming_;
};

}  // namespace tessalloc
