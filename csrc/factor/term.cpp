#include "factor/term.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <utility>

namespace approx::factor {
namespace {

// Stores the values without their greatest common divisor and returns it; 0 when all are zero.
int64_t assign(OperandParams& side, const Integers& values) {
  uint32_t bits = 0;
  int32_t low = values[0];
  int32_t high = values[0];
  for (const int32_t value : values) {
    bits |= static_cast<uint32_t>(value);
    low = std::min(low, value);
    high = std::max(high, value);
  }
  if (bits == 0) return 0;

  // Powers of two are the usual divisors and need no division. The odd part is soon down to 1.
  const int twos = std::countr_zero(bits);
  auto odd = static_cast<uint32_t>(std::gcd(low, high));
  odd >>= std::countr_zero(odd);
  for (int i = 0; i < kCodes && odd > 1; ++i) {
    odd = std::gcd(odd, static_cast<uint32_t>(std::abs(values[i])) % odd);
  }
  for (int i = 0; i < kCodes; ++i) side.values[i] = values[i] >> twos;
  if (odd > 1) {
    for (int32_t& value : side.values) value /= static_cast<int32_t>(odd);
  }
  const auto divisor = static_cast<int32_t>(odd << twos);
  side.low = low / divisor;
  side.high = high / divisor;
  return divisor;
}

// The square favours even widths, and the root pulls hardest on a side that nearly fits.
double cost_of_width(double width) {
  const double bytes = width / kByteWidth;
  return 0.5 * bytes * bytes + std::sqrt(std::max(bytes - 1, 0.0));
}

std::array<int8_t, kCodes> narrowed_side(const OperandParams& side, int64_t share) {
  const int64_t low = std::min(share * side.low, share * side.high);
  const int64_t high = std::max(share * side.low, share * side.high);
  const int64_t shift = std::clamp<int64_t>(0, INT8_MIN - low, INT8_MAX - high);
  std::array<int8_t, kCodes> bytes{};
  for (int i = 0; i < kCodes; ++i) bytes[i] = static_cast<int8_t>(share * side.values[i] + shift);
  return bytes;
}

// The int8 terms that plain cutting would make of a term, with the cost to break ties.
double pieces(const WideTerm& term) {
  return std::ceil(term.x_width / kByteWidth) * std::ceil(term.w_width / kByteWidth) +
         0.01 * term.cost();
}

// The best of several ways to cut the x side in two: into high and low bits, into a clamped part
// and its excess, into halves, or by taking one off its share.
std::pair<WideTerm, WideTerm> cut_x(const WideTerm& term) {
  std::pair<WideTerm, WideTerm> best;
  double fewest = std::numeric_limits<double>::infinity();
  const auto consider = [&](const auto& part_of) {
    Integers part{};
    Integers rest{};
    for (int i = 0; i < kCodes; ++i) {
      const int64_t value = term.x_share * term.x.values[i];
      const int64_t taken = part_of(value) * term.w_share();
      if (std::abs(taken) > kMaxEntry) return;
      part[i] = static_cast<int32_t>(taken);
      rest[i] = static_cast<int32_t>(value * term.w_share() - taken);
    }
    WideTerm first = term;
    WideTerm second = term;
    first.set_x(part);
    second.set_x(rest);
    if (first.scale == 0 || second.scale == 0 || !first.within_limit() || !second.within_limit())
      return;
    if (const double count = pieces(first) + pieces(second); count < fewest) {
      best = {first, second};
      fewest = count;
    }
  };
  for (int64_t radix = 2; radix <= kCodes; radix *= 2) {
    consider([&](int64_t value) { return value & -radix; });
  }
  if (term.x.may_shift) {
    const int64_t low = std::min(term.x_share * term.x.low, term.x_share * term.x.high);
    const int64_t high = std::max(term.x_share * term.x.low, term.x_share * term.x.high);
    consider([&](int64_t value) { return std::min(value, std::max<int64_t>(low + UINT8_MAX, 0)); });
    consider(
        [&](int64_t value) { return std::max(value, std::min<int64_t>(high - UINT8_MAX, 0)); });
  } else {
    consider([](int64_t value) { return std::clamp<int64_t>(value, INT8_MIN, INT8_MAX); });
  }
  consider([](int64_t value) { return value / 2; });
  consider([&](int64_t value) { return value / term.x_share; });
  return best;
}

}  // namespace

int64_t OperandParams::magnitude() const { return std::max(-low, high); }

double OperandParams::width(int64_t share) const {
  const double a = static_cast<double>(share) * low;
  const double b = static_cast<double>(share) * high;
  if (may_shift) return std::abs(a - b);
  return std::max(2 * std::max(a, b) + 1, -2 * std::min(a, b) - 1);
}

WideTerm::WideTerm(const Integers& x_values, const Integers& w_values, Shifts shifts) {
  x.may_shift = shifts.x;
  w.may_shift = shifts.w;
  scale = assign(x, x_values) * assign(w, w_values);
  balance();
}

void WideTerm::set_x(const Integers& values) {
  scale = assign(x, values);
  balance();
}

void WideTerm::set_w(const Integers& values) {
  scale = assign(w, values);
  balance();
}

bool WideTerm::within_limit() const {
  return static_cast<double>(scale) * static_cast<double>(x.magnitude() * w.magnitude()) <=
         kMaxEntry;
}

double WideTerm::cost() const { return cost_of_width(x_width) + cost_of_width(w_width); }

std::pair<WideTerm, WideTerm> WideTerm::limbs() const {
  if (x_width >= w_width) return cut_x(*this);
  const auto [first, second] = cut_x(transposed());
  return {first.transposed(), second.transposed()};
}

WideTerm WideTerm::transposed() const {
  WideTerm result = *this;
  std::swap(result.x, result.w);
  std::swap(result.x_width, result.w_width);
  result.x_share = w_share();
  return result;
}

Term WideTerm::narrowed() const {
  return {.x = narrowed_side(x, x_share), .w = narrowed_side(w, w_share())};
}

// Shares the scale so that the wider side is narrowest. Sign matters, as -128 fits and 128 does
// not.
void WideTerm::balance() {
  x_share = 1;
  x_width = w_width = scale == 0 ? 0 : std::numeric_limits<double>::infinity();
  const auto consider = [this](int64_t for_x, int64_t for_w) {
    for (const int64_t sign : {1, -1}) {
      const double new_x = x.width(sign * for_x);
      const double new_w = w.width(sign * for_w);
      if (std::max(new_x, new_w) < std::max(x_width, w_width)) {
        x_share = sign * for_x;
        x_width = new_x;
        w_width = new_w;
      }
    }
  };
  for (int64_t share = 1; share < kCodes && share * share <= scale; ++share) {
    if (scale % share != 0) continue;
    consider(share, scale / share);
    consider(scale / share, share);
  }
}

}  // namespace approx::factor
