// Finds a name for a trace under which nothing is lost. docs/formats.md has the rules, and
// the Python package's outputs.py follows them for the other files.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "os/file.h"

namespace tessalloc {

struct TraceHeader {
  std::array<char, 8> magic = {'\x89', 'T', 'E', 'S', 'S', 'T', 'R', 'C'};
  uint64_t version = 2;
  uint64_t run = 0;
  uint64_t device_bytes = 0;
};

struct TraceFile {
  os::File file;  // locked for as long as it is open
  std::string path;
};

// Leaves a file that holds only `header`, or throws std::runtime_error.
TraceFile create_trace_file(const std::string& asked_for, const TraceHeader& header);

}  // namespace tessalloc
