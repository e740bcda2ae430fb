#pragma once

#include <cstddef>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "status.h"

namespace simgpu {

// Decides which calls fail. A failed call has no effect.
class Faults {
 public:
  struct Rule {
    std::string call;  // empty for any driver call
    size_t skip;
    size_t times;
    Status error;
  };

  static inline thread_local bool spared = false;

  void add(Rule rule) { rules_.push_back(std::move(rule)); }

  void randomise(uint64_t seed, double probability) {
    random_.seed(seed);
    probability_ = probability;
  }

  void clear() {
    rules_.clear();
    probability_ = 0;
  }

  size_t injected() const { return injected_; }

  Status decide(std::string_view call) {
    if (spared) return kOk;
    // A caller cannot recover from a failed pop, so that one fails only by name.
    const bool any_matches = call.substr(0, 4) != "cuda" && call != "cuCtxPopCurrent";
    for (Rule& rule : rules_) {
      if (rule.times == 0 || !(rule.call.empty() ? any_matches : rule.call == call)) continue;
      if (rule.skip > 0) {
        --rule.skip;
        continue;
      }
      --rule.times;
      ++injected_;
      return rule.error;
    }
    if (probability_ == 0 || !any_matches || !std::bernoulli_distribution(probability_)(random_)) {
      return kOk;
    }
    ++injected_;
    return random_() % 2 ? kOutOfMemory : kUnknown;
  }

 private:
  std::vector<Rule> rules_;
  std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must repeat
  double probability_ = 0;
  size_t injected_ = 0;
};

}  // namespace simgpu
