// The built-in integer multipliers, for operands of up to 16 bits.
#pragma once

#include "core/quantiser.h"

namespace approx {

// The position of the highest set bit. `value` is not zero.
AL_HOST_DEVICE int leading_one(uint32_t value) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<int>(value));
#else
  return 31 - __builtin_clz(value);
#endif
}

// Mitchell (1962): adds two piecewise-linear logarithms, log2(1 + f) ~ f, and inverts the sum.
AL_HOST_DEVICE uint32_t mitchell(uint32_t a, uint32_t b) {
  const int a_log = leading_one(a | 1U);
  const int b_log = leading_one(b | 1U);
  const uint32_t one = 1U << (a_log + b_log);
  const uint32_t fractions = ((a << b_log) - one) + ((b << a_log) - one);
  return (fractions + greater(fractions, one)) & -uint32_t{a != 0} & -uint32_t{b != 0};
}

// DRUM (Hashemi, Bahar and Reda, 2015) keeps k bits of an operand from its leading one. When that
// drops any bits it sets the lowest kept one, which stands for their mean.
AL_HOST_DEVICE uint32_t drum_operand(uint32_t value, int k) {
  if ((value >> k) == 0) return value;
  const int dropped = leading_one(value) + 1 - k;
  return ((value >> dropped) | 1U) << dropped;
}

// Kulkarni, Gupta and Ercegovac (2011): 2 x 2 bit blocks that give 3 * 3 = 7. Every pair of base-4
// digits that are both 3 thus loses 2, at the weight of that pair.
AL_HOST_DEVICE uint32_t kulkarni(uint32_t a, uint32_t b) {
  const uint32_t a_threes = a & (a >> 1) & 0x5555U;
  const uint32_t b_threes = b & (b >> 1) & 0x5555U;
  return (a * b) - (2 * a_threes * b_threes);
}

// kSwappedArray is an array whose rows belong to the activation.
enum class FormulaKind : uint8_t { kArray, kMitchell, kDrum, kKulkarni, kSwappedArray, kCount };

struct FormulaParameters {
  FormulaKind kind = FormulaKind::kArray;
  // kArray: the partial-product bits to omit. Bit i of x times bit j of w lies in row j and column
  // i + j. Truncation omits low columns, perforation a run of rows, and a broken array both.
  int32_t first_row = 0, rows = 0, columns = 0;
  // kDrum: the bits to keep of each operand.
  int32_t k = 0;

  bool operator==(const FormulaParameters&) const = default;
};

// One built-in multiplier, as plain data that a kernel can take by value.
struct Formula : FormulaParameters {
  CodeFormat x_format, w_format;

  [[nodiscard]] AL_HOST_DEVICE bool is_array() const {
    return kind == FormulaKind::kArray || kind == FormulaKind::kSwappedArray;
  }

  // The operands are values, not bit patterns.
  AL_HOST_DEVICE int64_t operator()(int32_t x, int32_t w) const {
    if (kind == FormulaKind::kArray) return array_product(x, w, x_format.bits, w_format);
    if (kind == FormulaKind::kSwappedArray) return array_product(w, x, w_format.bits, x_format);
    const int64_t size = magnitude_product(x < 0 ? -x : x, w < 0 ? -w : w);
    return (x < 0) != (w < 0) ? -size : size;
  }

 private:
  // An array works in two's complement: the top bit of a signed operand weighs negative.
  [[nodiscard]] AL_HOST_DEVICE int64_t array_product(int32_t x, int32_t w, int x_width,
                                                     CodeFormat row_format) const {
    const int w_width = row_format.bits;
    const int32_t sign_row = row_format.is_signed ? 1 << (w_width - 1) : 0;
    const int32_t kept_rows = w & ((1 << w_width) - 1) & ~(((1 << rows) - 1) << first_row);
    const auto value_of = [sign_row](int32_t bits) {
      return int64_t{bits - 2 * (bits & sign_row)};
    };

    int64_t product = x * value_of(kept_rows);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int row = 0; row < lesser(columns, w_width); ++row) {
      const int cut = columns - row;
      // NOLINTNEXTLINE(clang-analyzer-core.BitwiseShift): row is below columns.
      const int32_t omitted = cut < x_width ? x & ((1 << cut) - 1) : x;
      product -= omitted * value_of(kept_rows & (1 << row));
    }
    return product;
  }

  [[nodiscard]] AL_HOST_DEVICE uint32_t magnitude_product(uint32_t a, uint32_t b) const {
    if (kind == FormulaKind::kMitchell) return mitchell(a, b);
    if (kind == FormulaKind::kDrum) return drum_operand(a, k) * drum_operand(b, k);
    return kulkarni(a, b);
  }
};

}  // namespace approx
