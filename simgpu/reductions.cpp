#include "reductions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace simgpu {
namespace {

// A 16-bit float: half has 10 bits of fraction, and bfloat16 has 7.
template <int kFraction>
class Narrow {
 public:
  Narrow() = default;

  explicit Narrow(double value) {
    int magnitude = std::isnan(value) ? kInfinity | kOne / 2 : kInfinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - kBias);
      const double steps = std::nearbyint(std::ldexp(std::abs(value), kFraction - exponent));
      magnitude = std::min((exponent + kBias - 1) * kOne + static_cast<int>(steps), kInfinity);
    }
    bits_ = static_cast<uint16_t>(magnitude | (std::signbit(value) ? kSign : 0));
  }

  explicit operator double() const {
    const int magnitude = bits_ & ~kSign;
    const int exponent = std::max(magnitude / kOne, 1);
    double value = std::ldexp(magnitude - (exponent - 1) * kOne, exponent - kBias - kFraction);
    if (magnitude >= kInfinity) value = magnitude == kInfinity ? HUGE_VAL : std::nan("");
    return bits_ & kSign ? -value : value;
  }

 private:
  static constexpr int kSign = 1 << 15;
  static constexpr int kOne = 1 << kFraction;
  static constexpr int kInfinity = kSign - kOne;
  static constexpr int kBias = kInfinity / kOne / 2;

  uint16_t bits_;
};

template <class Number>
Number combine(Number a, Number b, ReduceOp op) {
  // Integers wrap around.
  using Wide = std::conditional_t<std::is_integral_v<Number>, uint64_t, Number>;
  if (op == kMaximum) return std::max(a, b);
  if (op == kMinimum) return std::min(a, b);
  return static_cast<Number>(op == kProduct ? static_cast<Wide>(a) * static_cast<Wide>(b)
                                            : static_cast<Wide>(a) + static_cast<Wide>(b));
}

template <class Stored, class Number = Stored>
void reduce_into_first(std::vector<Bytes>& ranks, ReduceOp op) {
  for (size_t at = 0; at < ranks[0].size(); at += sizeof(Stored)) {
    const auto element = [&](size_t rank) {
      Stored stored;
      std::memcpy(&stored, &ranks[rank][at], sizeof stored);
      return static_cast<Number>(stored);
    };
    Number total = element(0);
    for (size_t rank = 1; rank < ranks.size(); ++rank) total = combine(total, element(rank), op);
    if (op == kAverage) total = static_cast<Number>(total / static_cast<Number>(ranks.size()));
    const auto stored = static_cast<Stored>(total);
    std::memcpy(&ranks[0][at], &stored, sizeof stored);
  }
}

constexpr std::array kReducers = {reduce_into_first<int8_t>,
                                  reduce_into_first<uint8_t>,
                                  reduce_into_first<int32_t>,
                                  reduce_into_first<uint32_t>,
                                  reduce_into_first<int64_t>,
                                  reduce_into_first<uint64_t>,
                                  reduce_into_first<Narrow<10>, double>,
                                  reduce_into_first<float>,
                                  reduce_into_first<double>,
                                  reduce_into_first<Narrow<7>, double>};

}  // namespace

size_t item_size(int type) {
  constexpr std::array<size_t, 12> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes.at(static_cast<size_t>(type));
}

bool can_reduce(int type) { return static_cast<size_t>(type) < kReducers.size(); }

Bytes scale(Bytes elements, const Bytes& factor, int type) {
  Bytes factors(elements.size());
  for (size_t at = 0; at < factors.size(); ++at) factors[at] = factor[at % factor.size()];
  return reduce({std::move(elements), std::move(factors)}, type, kProduct);
}

Bytes reduce(std::vector<Bytes> ranks, int type, ReduceOp op) {
  kReducers.at(static_cast<size_t>(type))(ranks, op);
  return std::move(ranks[0]);
}

}  // namespace simgpu
