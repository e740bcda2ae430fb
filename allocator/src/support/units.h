#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tessalloc {

using Address = uintptr_t;

constexpr size_t kKiB = size_t{1} << 10;
constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGiB = size_t{1} << 30;

// No device comes near this, and sums of such sizes cannot overflow.
constexpr size_t kLargestSize = size_t{1} << 50;

constexpr size_t round_down(size_t n, size_t unit) { return n / unit * unit; }
constexpr size_t round_up(size_t n, size_t unit) { return round_down(n + unit - 1, unit); }
constexpr size_t saturating_sub(size_t a, size_t b) { return a > b ? a - b : 0; }

// "4096", "16 MiB", "1.5g", "4Gi". Every unit is a power of 1024, as on a card's box.
size_t parse_size(const std::string& text);

// As parse_size, but refuses a bare number under 2 MiB: whoever writes 24 does not mean bytes.
size_t parse_memory_size(const std::string& text);

// "90", "5 min", "1h30m".
double parse_seconds(const std::string& text);

// "2.5%".
double parse_percentage(const std::string& text);

std::string format_size(size_t bytes);

}  // namespace tessalloc
