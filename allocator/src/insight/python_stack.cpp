#include "insight/python_stack.h"

#include <algorithm>

namespace tessalloc {
namespace {

// Of PyASCIIObject, in every CPython from 3.10 that has the GIL.
constexpr int64_t kLengthInString = 16;
constexpr int64_t kStateInString = 32;
constexpr uint32_t kCompactString = 1 << 5;
constexpr uint32_t kAsciiString = 1 << 6;

void append_utf8(std::string& text, uint32_t point) {
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  const uint32_t lead = more ? 0xff80U >> more : 0;
  text += static_cast<char>(lead | point >> 6 * more);
  for (int rest = more - 1; rest >= 0; --rest)
    text += static_cast<char>(0x80 | (point >> 6 * rest & 0x3f));
}

}  // namespace

uint64_t PythonStack::fingerprint() const {
  uint64_t hash = 0;
  const auto mix = [&](uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  };
  const uintptr_t module = walk([&](const char* code, int offset) {
    mix(reinterpret_cast<uintptr_t>(code) ^ static_cast<uint64_t>(offset) << 44);
    // A notebook's next cell may get this one's address, and then differs in its file name's end.
    const char* file = read(code, python_.file_in_code);
    if (read<uint32_t>(file, kStateInString) & kCompactString)
      mix(read<uint64_t>(file, python_.text_in_ascii + read<int64_t>(file, kLengthInString) - 8));
  });
  mix(module);
  return hash;
}

std::string PythonStack::describe_frame(char* code, int offset) const {
  return std::to_string(std::max(0, python_.line_of(code, offset))) + '\n' +
         utf8(read(code, python_.name_in_code)) + '\n' + utf8(read(code, python_.file_in_code));
}

std::string PythonStack::utf8(const char* string) const {
  constexpr int64_t kLongest = 1024;
  const auto state = read<uint32_t>(string, kStateInString);
  if (!(state & kCompactString)) return "?";
  const int64_t width = state >> 2 & 7;
  const int64_t start = state & kAsciiString ? python_.text_in_ascii : python_.text_in_compact;
  const auto length = read<int64_t>(string, kLengthInString);
  std::string text;
  for (int64_t index = std::max<int64_t>(0, length - kLongest); index < length; ++index) {
    const int64_t at = start + index * width;
    const uint32_t point = width == 1   ? read<uint8_t>(string, at)
                           : width == 2 ? read<uint16_t>(string, at)
                                        : read<uint32_t>(string, at);
    append_utf8(text, point < ' ' ? '?' : point);
  }
  return text;
}

}  // namespace tessalloc
