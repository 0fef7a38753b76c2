// The built-in floating-point multipliers. docs/floats.md states their results.
#pragma once

#include <type_traits>

#include "core/dtype.h"
#include "core/float_format.h"
#include "multiplier/functor.h"

namespace approx {

// A float in two parts. The circuit sees only the mantissas, and the two scales multiply exactly,
// so zero, underflow, overflow, Inf and NaN take no instruction of their own.
struct SplitFloat {
  uint32_t mantissa;  // in whichever form the functor wants
  float scale;        // a signed power of two, or the value itself if that is 0, Inf or NaN

  AL_HOST_DEVICE static uint32_t mantissa_of(float value) {
    return bit_cast<uint32_t>(value) & ((1U << kMantissaBits) - 1);
  }

  AL_HOST_DEVICE static float scale_of(float value) {
    const auto power = bit_cast<float>(bit_cast<uint32_t>(value) & (kSignBit | kInfinityBits));
    return value != value ? value : power;
  }

  // `significand` holds the bits of the mantissas' product, which is at least 1.
  AL_HOST_DEVICE static float product(uint32_t significand, SplitFloat x, SplitFloat w) {
    return rounded_product(bit_cast<float>(significand), rounded_product(x.scale, w.scale));
  }
};

// Adds the mantissas as integers, whose carry runs into the exponent. That is Mitchell's
// multiplier, and with an offset for the missing product of the mantissas, L-Mul (Luo and Sun,
// 2024).
struct MantissaSum {
  using Code = float;
  using Sum = float;
  using Operand = SplitFloat;

  uint32_t offset;  // in units of 2^-23

  // The mantissa of x stays below its sign and exponent, for add_fast.
  AL_HOST_DEVICE Operand decode_x(float x) const {
    return {bit_cast<uint32_t>(x) + (x == 0 ? 0 : offset), Operand::scale_of(x)};
  }
  AL_HOST_DEVICE Operand decode_w(float w) const {
    return {Operand::mantissa_of(w), Operand::scale_of(w)};
  }
  AL_HOST_DEVICE float operator()(Operand x, Operand w) const {
    const uint32_t significand = x.mantissa - bit_cast<uint32_t>(x.scale) + kOneBits;
    return Operand::product(significand + w.mantissa, x, w);
  }

#ifdef __CUDACC__
  // Products of such values are exact, and no sum of them is subnormal.
  __device__ static bool in_fast_range(float value) {
    return value == 0 || (fabsf(value) >= 0x1p-50F && fabsf(value) < 0x1p50F);
  }

  // Two instructions in place of four. Where x is 0, the integer sum is subnormal, and is flushed.
  __device__ float add_fast(Operand x, Operand w, float sum) const {
    asm("fma.rn.ftz.f32 %0, %1, %2, %0;"
        : "+f"(sum)
        : "f"(bit_cast<float>(x.mantissa + w.mantissa)), "f"(w.scale));
    return sum;
  }
#endif
};

// Looks the mantissas' product up. An entry is a carry into the exponent, then 7 bits of mantissa.
struct MantissaTable {
  using Code = float;
  using Sum = float;
  using Operand = SplitFloat;

  // A row then spans the banks of shared memory once, so lanes that share x never conflict.
  static constexpr int kBits = 7, kTableBytes = 1 << 2 * kBits;

  const uint8_t* table;  // [x][w]

  AL_HOST_DEVICE Operand decode_x(float x) const {
    return {decode_w(x).mantissa << kBits, Operand::scale_of(x)};
  }
  AL_HOST_DEVICE Operand decode_w(float w) const {
    return {Operand::mantissa_of(w) >> (kMantissaBits - kBits), Operand::scale_of(w)};
  }
  AL_HOST_DEVICE float operator()(Operand x, Operand w) const {
    const uint32_t entry = table[x.mantissa + w.mantissa];
    return Operand::product(kOneBits + (entry << (kMantissaBits - kBits)), x, w);
  }
};

// The IEEE product, in float32 or for doubles in float64. As ExactProduct<float> it also serves
// Family::MantissaProduct, whose only error is the rounding of its operands.
template <class Real>
struct ExactProduct {
  using Code = Real;
  using Sum = std::conditional_t<std::is_same_v<Real, double>, double, float>;
  using Operand = Sum;

  AL_HOST_DEVICE Operand decode_x(Code code) const { return static_cast<Operand>(code); }
  AL_HOST_DEVICE Operand decode_w(Code code) const { return static_cast<Operand>(code); }
  AL_HOST_DEVICE Sum operator()(Operand x, Operand w) const { return x * w; }
};

}  // namespace approx
