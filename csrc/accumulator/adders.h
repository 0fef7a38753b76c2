// The adders, for both devices. An adder is trivially copyable, and has:
//
//   Sum                                   int32_t where every value is known to fit, or int64_t, or
//                                         float
//   Sum operator()(Sum s, Sum p) const    one step; or else
//   void add(const Sum (&s)[N], Sum (&p)[N]) const    N independent steps, which overwrite p
//   Sum join(Sum total, Sum chunk) const  adds a finished chunk to the total
#pragma once

#include "core/accumulator.h"
#include "core/float_format.h"

namespace approx {

template <class T>
struct ExactChunks {
  using Sum = T;

  AL_HOST_DEVICE Sum join(Sum total, Sum chunk) const { return total + chunk; }
};

template <class T>
struct WrappingAdder : ExactChunks<T> {
  T low, mask;

  AL_HOST_DEVICE explicit WrappingAdder(const AccumulatorSpec& spec)
      : low(static_cast<T>(spec.lowest())), mask(static_cast<T>(spec.highest() - spec.lowest())) {}

  AL_HOST_DEVICE T operator()(T s, T p) const { return ((s + p - low) & mask) + low; }
};

template <class T>
struct SaturatingAdder : ExactChunks<T> {
  T low, high;

  AL_HOST_DEVICE explicit SaturatingAdder(const AccumulatorSpec& spec)
      : low(static_cast<T>(spec.lowest())), high(static_cast<T>(spec.highest())) {}

  AL_HOST_DEVICE T operator()(T s, T p) const { return lesser(greater(s + p, low), high); }
};

// Since a + b = (a | b) + (a & b), the lower part loses its AND. The carry gives the top bit of
// that back twice, so the error is minus the AND, read as a signed number.
template <class T>
struct LowerOrAdder : ExactChunks<T> {
  T top, mask;

  AL_HOST_DEVICE explicit LowerOrAdder(const AccumulatorSpec& spec)
      : top(T{1} << (spec.bits - 1)), mask(2 * top - 1) {}

  AL_HOST_DEVICE T operator()(T s, T p) const { return s + p + top - ((s & p & mask) ^ top); }
};

// A circuit of up to 8 bits.
template <class T>
struct TableAdder : ExactChunks<T> {
  const int16_t* errors;

  AL_HOST_DEVICE explicit TableAdder(const Accumulator& accumulator) : errors(accumulator.errors) {}

  AL_HOST_DEVICE static int index(T s, T p) { return static_cast<int>((s & 255) << 8 | (p & 255)); }
  AL_HOST_DEVICE T operator()(T s, T p) const { return s + p + errors[index(s, p)]; }
};

// Rounds s + p once to an IEEE-style format of at most 8 exponent and 23 mantissa bits. It works on
// bit patterns and has no branch, so that it vectorises.
class FloatAdder : public ExactChunks<float> {
 public:
  AL_HOST_DEVICE explicit FloatAdder(const AccumulatorSpec& spec)
      : dropped_(kMantissaBits - spec.bits),
        least_exponent_(129 - (1 << (spec.exponent_bits - 1))),
        largest_(((256 - least_exponent_) << kMantissaBits) - (1 << dropped_)),
        quantum_(greater(least_exponent_ - spec.bits, 0) << kMantissaBits),
        nearest_(spec.rounding == Rounding::Nearest ? -1 : 0),
        down_(spec.rounding == Rounding::Down ? -1 : 0) {}

  // Dekker's Fast2Sum gives what the float32 sum has lost.
  AL_HOST_DEVICE float operator()(float s, float p) const {
    const auto a = bit_cast<int32_t>(s), b = bit_cast<int32_t>(p);
    const int32_t swap = (a & kSize) < (b & kSize) ? a ^ b : 0;
    const float sum = s + p;
    return round(sum, bit_cast<float>(b ^ swap) - (sum - bit_cast<float>(a ^ swap)));
  }

  // Rounds nearest + error, where `nearest` is that number rounded to float32. The error is NaN if
  // an operand was not finite.
  AL_HOST_DEVICE float round(float nearest, float error) const {
    constexpr int32_t kInfinity = kInfinityBits, kBelowQuantum = kMantissaBits + 2;
    const auto word = bit_cast<int32_t>(nearest), lost = bit_cast<int32_t>(error);
    const int32_t size = word & kSize, inexact = (lost & kSize) != 0 ? 1 : 0;
    const int32_t truncated = lesser(size, kInfinity) - (inexact & ((word ^ lost) >> 31));

    const int32_t exponent = greater(truncated >> kMantissaBits, 1);
    const int32_t base = (exponent - 1) << kMantissaBits, significand = truncated - base;
    const int32_t shift = lesser(dropped_ + greater(least_exponent_ - exponent, 0), +kBelowQuantum);
    const int32_t low = (1 << shift) - 1, away = down_ & (word >> 31);
    const int32_t to_nearest = (low >> 1) + ((significand >> shift | inexact) & 1);
    const int32_t kept = (significand + (nearest_ & to_nearest) + (away & (low + inexact))) & ~low;

    int32_t result = shift == kBelowQuantum ? quantum_ : base + (kept & ~(1 << 25));
    result = kept == 0 ? 0 : result;
    result = (shift | ~nearest_) == 0 ? size : result;
    const int32_t overflow = (nearest_ | away) != 0 ? kInfinity : largest_;
    result = result > largest_ ? overflow : result;
    result = (lost & kSize) > kInfinity ? size : result;
    return bit_cast<float>((word & ~kSize) | result);
  }

 private:
  static constexpr int32_t kSize = 0x7fffffff;

  int32_t dropped_,
      least_exponent_;         // the exponent of the least normal value, as float32 biases it
  int32_t largest_, quantum_;  // the largest and the least positive value, as bits
  int32_t nearest_, down_;     // masks
};

// A float sum of integer products, which is an integer until it overflows. Inf and NaN are held as
// integers that no finite sum reaches.
class RoundedIntegerAdder {
 public:
  using Sum = int64_t;

  AL_HOST_DEVICE explicit RoundedIntegerAdder(const AccumulatorSpec& spec) : floats_(spec) {}

  AL_HOST_DEVICE static bool is_finite(Sum sum) { return -kLimit < sum && sum < kLimit; }

  AL_HOST_DEVICE static float value_of(Sum sum) {
    if (is_finite(sum)) return static_cast<float>(sum);
    return bit_cast<float>(sum == kNan ? kNanBits : kInfinityBits | (sum < 0 ? kSignBit : 0));
  }

  AL_HOST_DEVICE Sum operator()(Sum s, Sum p) const {
    if (!is_finite(s) || !is_finite(p)) return join(s, p);
    const auto nearest = static_cast<float>(s + p);
    return held(floats_.round(nearest, static_cast<float>(s + p - static_cast<Sum>(nearest))));
  }

  AL_HOST_DEVICE Sum join(Sum total, Sum chunk) const {
    return held(value_of(total) + value_of(chunk));
  }

 private:
  static constexpr Sum kLimit = Sum{1} << 61, kInfinity = 0x7fffffffffffffff, kNan = ~kInfinity;

  AL_HOST_DEVICE static Sum held(float value) {
    if (-0x1p61F < value && value < 0x1p61F) return static_cast<Sum>(value);
    return value > 0 ? kInfinity : value < 0 ? -kInfinity : kNan;
  }

  FloatAdder floats_;
};

// Calls visitor(adder) for any adder of integers but a Compiled one. A Float takes int64_t.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class T, class Visitor>
AL_HOST_DEVICE void visit_integer_adder(const Accumulator& accumulator, const Visitor& visitor) {
  const AdderKind kind = accumulator.kind;
  if (kind == AdderKind::Saturate) return visitor(SaturatingAdder<T>(accumulator));
  if (kind == AdderKind::Wrap) return visitor(WrappingAdder<T>(accumulator));
  if (kind == AdderKind::LowerOr) return visitor(LowerOrAdder<T>(accumulator));
  if (kind == AdderKind::Table) return visitor(TableAdder<T>(accumulator));
  if constexpr (sizeof(T) == 8) visitor(RoundedIntegerAdder(accumulator));
}

// p[i] = adder(s[i], p[i])
template <class Adder, class Sum, int kLanes>
AL_HOST_DEVICE void add_lanes(const Adder& adder, const Sum (&s)[kLanes], Sum (&p)[kLanes]) {
  if constexpr (requires { adder.add(s, p); }) {
    adder.add(s, p);
  } else {
    for (int i = 0; i < kLanes; ++i) p[i] = adder(s[i], p[i]);
  }
}

}  // namespace approx
