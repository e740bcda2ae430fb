#pragma once

#include <iostream>
#include <string>

namespace tessalloc {

// In one write, so that the lines of several ranks do not mix.
inline void warn(const std::string& text) { std::cerr << "tessalloc: warning: " + text + '\n'; }

}  // namespace tessalloc
