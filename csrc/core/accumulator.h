// How a contraction adds its products up. docs/accumulators.md states each step.
#pragma once

#include "core/portable.h"

namespace approx {

enum class AdderKind : uint8_t { Exact, Wrap, Saturate, LowerOr, Table, Compiled, Float };
enum class Rounding : uint8_t { Nearest, Zero, Down };

constexpr int kMostTreeLevels = 12;

struct AccumulatorSpec {
  AdderKind kind = AdderKind::Exact;
  int bits = 0;  // of the sum, of the lower part, of the circuit, or of a float's mantissa
  int exponent_bits = 0;
  Rounding rounding = Rounding::Nearest;
  int chunk = 0;  // 0 for one chunk
  int tree_levels = 0;
  bool channels_last = false;
  int64_t compiled_number = 0;
  bool is_signed = true;

  AL_HOST_DEVICE bool is_exact() const { return kind == AdderKind::Exact; }

  // The range of a wrapping or saturating sum.
  AL_HOST_DEVICE int64_t lowest() const { return is_signed ? -(int64_t{1} << (bits - 1)) : 0; }
  AL_HOST_DEVICE int64_t highest() const { return lowest() + (int64_t{1} << bits) - 1; }

  bool operator==(const AccumulatorSpec&) const = default;
};

// The entries of a Table adder's errors.
constexpr int kAdderEntries = 1 << 16;

struct Accumulator : AccumulatorSpec {
  // Of a Table: adder(a, b) - a - b, as [low byte of s][low byte of p], on the product's device.
  const int16_t* errors = nullptr;
};

// Narrows an exact sum, for the accumulators whose result does not depend on the order: one that
// wraps, and one that saturates on products which are never negative.
struct Narrowing {
  enum class Kind : uint8_t { None, Wrap, Clamp };

  Kind kind = Kind::None;
  int64_t lowest = 0, highest = 0;

  AL_HOST_DEVICE bool exists() const { return kind != Kind::None; }

  // Sum is int64_t, or uint32_t where both the sum and the result fit an int32_t.
  template <class Sum>
  AL_HOST_DEVICE Sum operator()(Sum sum) const {
    const auto low = static_cast<Sum>(lowest), high = static_cast<Sum>(highest);
    return kind == Kind::Wrap ? ((sum - low) & (high - low)) + low : lesser(sum, high);
  }
};

}  // namespace approx
