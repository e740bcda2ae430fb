#pragma once

#include <algorithm>
#include <string>

namespace tessalloc {

// Without surrounding blanks and quotes, which survive env files and container manifests.
inline std::string trimmed(const std::string& text) {
  constexpr const char* kPadding = " \t\r\n\"'";
  const size_t first = text.find_first_not_of(kPadding);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(kPadding) - first + 1);
}

// ASCII only, so that the locale has no say.
inline std::string lowered(std::string text) {
  std::transform(text.begin(), text.end(), text.begin(),
                 [](char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c | 0x20) : c; });
  return text;
}

}  // namespace tessalloc
