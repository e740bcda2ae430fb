#include "support/units.h"

#include <array>
#include <cmath>
#include <iomanip>
#include <locale>
#include <map>
#include <optional>
#include <sstream>

#include "support/error.h"
#include "support/text.h"

namespace tessalloc {
namespace {

struct Quantity {
  double number;
  std::string unit;
};

std::optional<Quantity> parse_quantity(const std::string& text) {
  const std::string clean = lowered(trimmed(text));
  const size_t unit_at = std::min(clean.find_first_not_of("0123456789."), clean.size());
  std::istringstream digits(clean.substr(0, unit_at));
  digits.imbue(std::locale::classic());
  double number = 0;
  if (!(digits >> number) || !digits.eof()) return std::nullopt;
  return Quantity{number, trimmed(clean.substr(unit_at))};
}

std::optional<double> bytes_per(const std::string& unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const size_t power = std::string("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string::npos) return {};
  if (!(rest.empty() || rest == "b" || rest == "i" || rest == "ib")) return {};
  return std::pow(1024.0, static_cast<double>(power + 1));
}

std::optional<double> seconds_per(const std::string& unit) {
  static const std::map<std::string, double> units = {
      {"ms", 0.001},  {"s", 1},    {"sec", 1},   {"second", 1},  {"m", 60},    {"min", 60},
      {"minute", 60}, {"h", 3600}, {"hr", 3600}, {"hour", 3600}, {"d", 86400}, {"day", 86400}};
  const bool is_plural = unit.size() > 2 && unit.back() == 's';
  const auto found = units.find(is_plural ? unit.substr(0, unit.size() - 1) : unit);
  return found == units.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

size_t parse_size(const std::string& text) {
  const auto quantity = parse_quantity(text);
  const auto unit = quantity ? bytes_per(quantity->unit) : std::nullopt;
  if (!quantity || !unit || (*unit == 1 && std::trunc(quantity->number) != quantity->number)) {
    throw Error(TESSALLOC_INVALID_ARGUMENT,
                "'" + text + "' is not a size; write it like 16MiB or 1.5GiB");
  }
  const double bytes = quantity->number * *unit;
  if (bytes > static_cast<double>(kLargestSize)) {
    throw Error(TESSALLOC_INVALID_ARGUMENT,
                "'" + text + "' is over the largest size, " + format_size(kLargestSize));
  }
  return static_cast<size_t>(bytes);
}

size_t parse_memory_size(const std::string& text) {
  const auto quantity = parse_quantity(text);
  if (quantity && quantity->unit.empty() && quantity->number > 0 && quantity->number < 2 * kMiB) {
    const std::string number = trimmed(text);
    throw Error(TESSALLOC_INVALID_ARGUMENT,
                "'" + text + "' needs a unit, as in " + number + "MiB or " + number + "GiB");
  }
  return parse_size(text);
}

double parse_seconds(const std::string& text) {
  std::istringstream parts(lowered(trimmed(text)));
  parts.imbue(std::locale::classic());
  double seconds = 0;
  bool is_first = true;
  for (double number = 0; parts >> number && number >= 0; is_first = false) {
    std::string unit;
    parts >> std::ws;
    while (parts.peek() >= 'a' && parts.peek() <= 'z') unit += static_cast<char>(parts.get());
    const bool is_last = (parts >> std::ws).eof();
    // The 30 of "1h30" could be minutes or seconds.
    const auto scale = seconds_per(unit.empty() && is_first && is_last ? "s" : unit);
    if (!scale) break;
    seconds += number * *scale;
    if (is_last && seconds > 0) return seconds;
  }
  throw Error(TESSALLOC_INVALID_ARGUMENT,
              "'" + text + "' is not a time above zero, such as 90s, 5min or 1h30m");
}

double parse_percentage(const std::string& text) {
  const auto quantity = parse_quantity(text);
  // A bare 0.5 could be a half or half a percent.
  if (!quantity || !(quantity->unit == "%" || (quantity->unit.empty() && quantity->number == 0))) {
    throw Error(TESSALLOC_INVALID_ARGUMENT,
                "'" + text + "' is not a percentage; write it like 4% or 2.5%");
  }
  return quantity->number / 100;
}

std::string format_size(size_t bytes) {
  if (bytes < kKiB) return std::to_string(bytes) + " bytes";
  constexpr std::array<const char*, 3> kUnits = {"KiB", "MiB", "GiB"};  // as in PyTorch's messages
  double number = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; number >= 1024 && unit + 1 < kUnits.size(); ++unit) number /= 1024;
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::fixed << std::setprecision(2) << number << ' ' << kUnits[unit];
  return text.str();
}

}  // namespace tessalloc
