#include "insight/trace_writer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "os/guarded_mapping.h"
#include "support/units.h"
#include "support/warning.h"

namespace tessalloc {
namespace {

// Chunks grow with the file, so that a short job leaves little padding.
constexpr size_t kFirstChunk = 256 * kKiB;
constexpr size_t kLargestChunk = 8 * kMiB;
constexpr size_t kBytesBetweenChecks = 4 * kKiB;

size_t chunk_bytes_at(size_t offset) { return std::clamp(offset, kFirstChunk, kLargestChunk); }

[[noreturn]] void report_interference() {
  throw std::runtime_error("the file was truncated or overwritten");
}

std::unique_ptr<os::GuardedMapping> map_chunk(const os::File& file, size_t offset) {
  const size_t bytes = chunk_bytes_at(offset);
  const size_t expected_size = std::max(offset, sizeof(TraceHeader));
  if (file.size() != expected_size) report_interference();
  file.extend(expected_size, offset + bytes);
  auto chunk = std::make_unique<os::GuardedMapping>(file.descriptor(), offset, bytes);
  chunk->populate();
  return chunk;
}

}  // namespace

TraceWriter::TraceWriter(const std::string& path, uint64_t run, size_t device_bytes) {
  TraceHeader header;
  header.run = run;
  header.device_bytes = last_word_ = device_bytes;
  try {
    trace_ = create_trace_file(path, header);
    chunk_ = map_chunk(trace_.file, 0);
    next_ = end_ = static_cast<uint64_t*>(chunk_->address()) + sizeof header / sizeof *next_;
    prepare_next(nullptr);
  } catch (const std::runtime_error& error) {
    has_ended_ = true;
    warn("cannot record to " + path + ", so the job runs without: " + error.what());
  }
}

TraceWriter::~TraceWriter() = default;

// Page faults cost more than the writing, so another thread takes them in advance.
void TraceWriter::prepare_next(std::unique_ptr<os::GuardedMapping> finished) {
  coming_ = std::async(std::launch::async | std::launch::deferred,
                       [&file = trace_.file, old = std::shared_ptr(std::move(finished)),
                        offset = chunk_offset_ + chunk_bytes_at(chunk_offset_)]() mutable {
                         old.reset();
                         return map_chunk(file, offset);
                       });
}

void TraceWriter::write(const Event& event) {
  constexpr uint64_t kAllocationsBetweenTimes = 128;
  if (event.kind == Event::kStep ||
      (event.kind == Event::kAllocate && allocations_++ % kAllocationsBetweenTimes == 0)) {
    write_time();
  }
  write_word(event.kind, event.number, event.tag);
}

void TraceWriter::write_stack_of(uint64_t block, uint32_t stack) {
  // Another thread may have allocated since.
  if (block + 1 != allocations_) write_detail(kEarlierBlock, block);
  write_detail(kStackOfBlock, stack);
}

void TraceWriter::write_time() {
  const auto passed = std::chrono::steady_clock::now() - began_;
  write_detail(kMilliseconds, static_cast<uint64_t>(passed / std::chrono::milliseconds(1)));
}

void TraceWriter::write_text(Detail end, const std::string& text) {
  constexpr size_t kBytesPerWord = 5;
  for (size_t at = 0; at < text.size(); at += kBytesPerWord) {
    uint64_t characters = 0;
    text.copy(reinterpret_cast<char*>(&characters), kBytesPerWord, at);
    write_detail(kCharacters, characters);
  }
  write_detail(end, 0);
  if (end == kEndOfRemark) write_time();
}

size_t TraceWriter::offset_of_next() const {
  const auto words = static_cast<size_t>(next_ - static_cast<uint64_t*>(chunk_->address()));
  return chunk_offset_ + words * sizeof *next_;
}

void TraceWriter::check_and_write(uint64_t word) {
  if (has_ended_) return;
  try {
    const size_t offset = offset_of_next();
    uint64_t in_file = 0;
    if (trace_.file.read_at(offset - sizeof word, &in_file, sizeof in_file) != sizeof in_file ||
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
    if (os::GuardedMapping::is_guarded()) {
      end_ = next_ + (kBytesBetweenChecks - offset % kBytesBetweenChecks) / sizeof word;
      *next_++ = word;
    } else {
      trace_.file.write_at(offset, &word, sizeof word);
      end_ = ++next_;
    }
  } catch (const std::runtime_error& error) {
    has_ended_ = true;
    end_ = next_;
    warn("the trace in " + trace_.path + " ends here, and the job goes on: " + error.what());
  }
}

}  // namespace tessalloc
