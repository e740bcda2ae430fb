#pragma once

#include <functional>
#include <iostream>
#include <string>
#include <utility>

namespace tessalloc {

// In one write, so that the lines of several ranks do not mix.
inline void warn(const std::string& text) { std::cerr << "tessalloc: warning: " + text + '\n'; }

// Warnings about one device, which a replay collects instead of printing them.
class DeviceWarnings {
 public:
  using Sink = std::function<void(const std::string&)>;

  explicit DeviceWarnings(int device) : device_(device) {}

  void set_sink(Sink sink) { sink_ = std::move(sink); }
  // For what needs no action. A replay has nothing of the kind.
  void mention(const std::string& text) const {
    std::cerr << "tessalloc: GPU " + std::to_string(device_) + ": " + text + '\n';
  }
  void say(const std::string& text) const { sink_("GPU " + std::to_string(device_) + ": " + text); }

 private:
  int device_;
  Sink sink_ = warn;
};

}  // namespace tessalloc
