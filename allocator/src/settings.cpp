#include "settings.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <sstream>

#include "support/error.h"
#include "support/text.h"
#include "support/units.h"

namespace tessalloc {
namespace {

constexpr size_t kLongestText = 4096;

[[noreturn]] void reject(const std::string& why) { throw Error(TESSALLOC_INVALID_ARGUMENT, why); }

size_t parse_page_size(const std::string& value) {
  if (lowered(value) == "auto") return 0;
  const size_t size = parse_size(value);
  if (size == 0 || size % (2 * kMiB) != 0 || size > kGiB) {
    reject("'" + value + "' is not a multiple of 2MiB between 2MiB and 1GiB");
  }
  return size;
}

double parse_slack(const std::string& value) {
  const double slack = parse_percentage(value);
  if (slack > 10) reject("'" + value + "' is over 1000%");
  return slack;
}

bool parse_plain(const std::string& value) {
  const std::string kind = lowered(value);
  if (kind != "plain" && kind != "expandable") {
    reject("'" + value + "' is neither expandable nor plain");
  }
  return kind == "plain";
}

// spill:4 would be four bytes, and do nothing.
size_t parse_spill(const std::string& value) {
  const size_t size = parse_size(value);
  if (size > 0 && size < 2 * kMiB)
    reject("'" + value + "' is less than a page; write it like 4GiB");
  return size;
}

int parse_switch(const std::string& value) {
  const std::string word = lowered(value);
  if (word == "on" || word == "true" || word == "yes" || word == "1") return 1;
  if (word == "off" || word == "false" || word == "no" || word == "0") return 0;
  reject("'" + value + "' is neither on nor off");
}

double parse_duration(const std::string& value) {
  static const std::map<std::string, double> units = {
      {"", 1}, {"s", 1}, {"sec", 1}, {"seconds", 1}, {"m", 60}, {"min", 60}, {"minutes", 60}};
  std::istringstream text(lowered(value));
  double number = 0;
  std::string unit;
  std::string rest;
  if (!(text >> number) || !(number > 0) || (text >> unit >> rest) || units.count(unit) == 0) {
    reject("'" + value + "' is not a time such as 90s or 5min");
  }
  return number * units.at(unit);
}

size_t parse_host_limit(const std::string& value) {
  const size_t size = parse_size(value);
  if (size > 0 && size < kMiB) reject("'" + value + "' is less than 1MiB; write it like 64GiB");
  return size;
}

void assign(Settings& settings, const std::string& key, const std::string& value) {
  if (key == "page_size") {
    settings.page_size = parse_page_size(value);
  } else if (key == "slack") {
    settings.slack = parse_slack(value);
  } else if (key == "segments") {
    settings.plain_segments = parse_plain(value);
  } else if (key == "headroom") {
    settings.headroom = lowered(value) == "auto" ? std::nullopt : std::optional(parse_size(value));
  } else if (key == "spill") {
    settings.spill = lowered(value) == "off" ? 0 : parse_spill(value);
  } else if (key == "device") {
    settings.switches.device = parse_switch(value);
  } else if (key == "jemalloc") {
    settings.switches.jemalloc = parse_switch(value);
  } else if (key == "pinned") {
    settings.switches.pinned = parse_switch(value);
  } else if (key == "watchdog") {
    settings.switches.watchdog = parse_switch(value);
  } else if (key == "stall") {
    settings.switches.stall_seconds = parse_duration(value);
  } else if (key == "host_limit") {
    settings.switches.host_limit = lowered(value) == "off" ? 0 : parse_host_limit(value);
  } else {
    reject(
        "unknown key; the keys are device, headroom, host_limit, jemalloc, page_size, pinned, "
        "segments, slack, spill, stall and watchdog");
  }
}

}  // namespace

void Settings::apply(const std::string& text, const std::string& source) {
  if (text.size() > kLongestText) {
    reject(source + " is longer than " + std::to_string(kLongestText) + " characters");
  }
  std::string separated = text;
  std::replace_if(
      separated.begin(), separated.end(), [](char c) { return c == ';' || c == '\n'; }, ',');
  std::istringstream items(separated);
  std::map<std::string, std::string> seen;
  for (std::string item; std::getline(items, item, ',');) {
    item = trimmed(item);
    if (item.empty()) continue;
    try {
      const size_t colon = item.find_first_of(":=");
      if (colon == std::string::npos) reject("write it as key:value");
      std::string key = lowered(trimmed(item.substr(0, colon)));
      std::replace(key.begin(), key.end(), '-', '_');
      const std::string value = trimmed(item.substr(colon + 1));
      assign(*this, key, value);
      if (seen.emplace(key, lowered(value)).first->second != lowered(value)) {
        reject("the key is given twice, with different values");
      }
    } catch (const Error& error) {
      std::ostringstream message;
      message << source << ": '" << item << "': " << error.what();
      reject(message.str());
    }
  }
}

Settings Settings::load(const char* overrides) {
  Settings settings;
  if (const char* text = std::getenv("TESSALLOC_CONF")) {  // NOLINT(concurrency-mt-unsafe)
    settings.apply(text, "TESSALLOC_CONF");
  }
  if (overrides) settings.apply(overrides, "settings");
  return settings;
}

}  // namespace tessalloc
