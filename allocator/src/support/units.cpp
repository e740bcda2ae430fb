#include "support/units.h"

#include <array>
#include <cmath>
#include <iomanip>
#include <locale>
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
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string::npos || !(rest.empty() || rest == "b" || rest == "ib")) return {};
  return std::pow(1024.0, static_cast<double>(power + 1));
}

}  // namespace

size_t parse_size(const std::string& text) {
  const auto quantity = parse_quantity(text);
  const auto unit = quantity ? bytes_per(quantity->unit) : std::nullopt;
  if (!quantity || !unit || (*unit == 1 && std::trunc(quantity->number) != quantity->number)) {
    throw Error(TESSALLOC_INVALID_ARGUMENT,
                "'" + text + "' is not a size; write it like 4096, 16MiB or 1.5GiB");
  }
  const double bytes = quantity->number * *unit;
  if (bytes > static_cast<double>(kLargestSize)) {
    throw Error(TESSALLOC_INVALID_ARGUMENT,
                "'" + text + "' is over the largest size, " + format_size(kLargestSize));
  }
  return static_cast<size_t>(bytes);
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
