// Writes a trace straight into a mapped file, so that whatever was written survives the process.
// docs/replay.md has the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <string>

namespace tessalloc {

// For one thread at a time.
class Recorder {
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
  };

  static constexpr size_t kLargestNumber = (size_t{1} << 44) - 1;

  // See tessalloc_record. Throws Error if no file can be made.
  Recorder(const std::string& path, uint64_t run, size_t device_bytes);
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  void write(Kind kind, uint64_t number = 0, uint64_t tag = 0) {
    if (next_ == end_) advance();
    *next_++ = number << 20 | (tag & 0xffff) << 4 | kind;
  }

  // Returns the block's number, which is its place among the allocations.
  uint64_t write_allocation(size_t bytes, size_t stream) {
    write(kAllocate, bytes, stream);
    return allocations_++;
  }

 private:
  struct Chunk {
    uint64_t* words = nullptr;
    size_t bytes = 0;
    int error = 0;
  };

  void open_unused(const std::string& path, uint64_t run);
  Chunk map_chunk(size_t offset, size_t bytes) const;
  void advance();
  void prepare_next(Chunk finished);

  uint64_t* next_ = nullptr;
  uint64_t* end_ = nullptr;
  uint64_t allocations_ = 0;
  std::string path_;
  int file_ = -1;
  size_t file_size_ = 0;
  Chunk chunk_;
  std::future<Chunk> coming_;
  uint64_t nowhere_ = 0;  // takes the writes once the disk is full
};

}  // namespace tessalloc
