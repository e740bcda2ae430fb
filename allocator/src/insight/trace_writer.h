// Writes a trace straight into a mapped file, so that whatever was written survives the process.
// docs/formats.md has the format.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <string>

#include "blocks/events.h"
#include "insight/trace_file.h"

namespace tessalloc {

namespace os {
class GuardedMapping;
}

// For one thread at a time. Trouble with the file ends the trace with a warning, never the job.
class TraceWriter {
 public:
  // The tags of the words that are no event.
  enum Detail : uint8_t {
    kMilliseconds = 1,
    kStackOfBlock,
    kStackOfRefusal,
    kCharacters,
    kEndOfText,
    kEndOfRemark,
    kEarlierBlock,
    kShownRefusal,
    kFinalVerdict,
  };

  static constexpr size_t kLargestNumber = (size_t{1} << 44) - 1;

  // See tessalloc_record.
  TraceWriter(const std::string& path, uint64_t run, size_t device_bytes);
  ~TraceWriter();
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;

  void write(const Event& event);
  void write_detail(Detail tag, uint64_t number) { write_word(kDetail, number, tag); }
  void write_stack_of(uint64_t block, uint32_t stack);
  void write_text(Detail end, const std::string& text);

 private:
  static constexpr uint8_t kDetail = 15;

  void write_word(uint8_t kind, uint64_t number, uint64_t tag) {
    const uint64_t word = number << 20 | (tag & 0xffff) << 4 | kind;
    // If the last word is gone, the file now holds what someone else has put there.
    if (kind == Event::kStep || next_ == end_ || next_[-1] != last_word_)
      return check_and_write(word);
    *next_++ = last_word_ = word;
  }
  void write_time();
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
