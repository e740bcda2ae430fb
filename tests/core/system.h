// What the tests ask of the operating system. linux/ and windows/ each have the answers.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#define SKIP_ON_WINDOWS(reason) \
  if (::tessalloc::kIsWindows) GTEST_SKIP() << (reason)

namespace tessalloc {

#ifdef _WIN32
constexpr bool kIsWindows = true;
#else
constexpr bool kIsWindows = false;
#endif

constexpr const char* kNoFork = "Windows has no fork";
constexpr const char* kNoSharing = "processes do not share a GPU's memory on Windows";
constexpr const char* kNoProcFiles = "it reads the files of Linux's /proc and /sys";

// Null removes it.
void set_variable(const char* name, const char* value);
// A path that no other process uses.
std::string temporary_path(const std::string& name);
std::vector<uint64_t> thread_ids();
std::string thread_name(uint64_t id);
// What malloc has handed out.
size_t heap_bytes();

// A copy of this process, which runs `body` and ends.
class Fork {
 public:
  explicit Fork(const std::function<bool()>& body);
  bool has_succeeded() const;

 private:
  int child_ = 0;
};

}  // namespace tessalloc
