// The programs of bench/harness/program.py.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <vector>

namespace bench {

// In the order of `Kind` in program.py, which says what the arguments are.
enum class Kind : uint64_t {
  kAllocate,
  kFree,
  kLaunch,
  kUpload,
  kUseStream,
  kWaitStream,
  kRecordStream,
  kWaitForStream,
  kWaitForDevice,
  kEmptyCache,
  kCreatePool,
  kEnterPool,
  kLeavePool,
  kDropPool,
  kBeginCapture,
  kEndCapture,
  kReplay,
  kEndStep,
  kEndEpoch,
  kEndWarmUp,
};

struct Instruction {
  Kind kind;
  uint64_t first, second;
};

inline std::vector<Instruction> load(const std::string& path) {
  std::vector<Instruction> program(std::filesystem::file_size(path) / sizeof(Instruction));
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(program.data()),
            static_cast<std::streamsize>(program.size() * sizeof(Instruction)));
  return program;
}

}  // namespace bench
