// Operands with a scale for each block of K. docs/block-formats.md states the arithmetic.
#pragma once

#include "core/float_format.h"
#include "core/quantiser.h"

namespace approx {

// What one code is: an integer, the bit pattern of a float of up to 8 bits, or a 16-bit float.
struct Element {
  enum class Kind : uint8_t { kInteger, kNarrowFloat, kFloat16, kBFloat16 };

  Kind kind = Kind::kInteger;
  CodeFormat codes;
  int mantissa = 0, bias = 0;  // of a float
  float largest = 0;

  AL_HOST_DEVICE int bytes() const { return codes.bits > 8 ? 2 : 1; }

  // The narrow float nearest to a value: ties to even, saturating, with subnormals.
  AL_HOST_DEVICE int pattern(float value) const {
    const float size = lesser(fabsf(value), largest);
    const int least = 128 - bias, exponent = greater(bit_cast<int>(size) >> kMantissaBits, least);
    // Floats next to this one have the format's spacing at that exponent.
    const int anchor = (exponent + kMantissaBits - mantissa) << kMantissaBits;
    const int steps = bit_cast<int>(size + bit_cast<float>(anchor)) - anchor;
    const int sign = static_cast<int>(bit_cast<uint32_t>(value) >> 31) << (codes.bits - 1);
    return sign | (((exponent - least) << mantissa) + steps);
  }

  // The number that a code of up to 8 bits, or a 16-bit float, stands for.
  AL_HOST_DEVICE float value(uint32_t code) const {
    if (kind == Kind::kBFloat16) return bit_cast<float>(code << 16);
    if (kind == Kind::kFloat16)
      return static_cast<float>(bit_cast<Float16>(static_cast<uint16_t>(code)));
    if (kind == Kind::kInteger) {
      return codes.is_signed ? static_cast<float>(static_cast<int8_t>(code))
                             : static_cast<float>(code);
    }
    // Its fields in the place of a float32's differ from it only by the bias.
    const uint32_t sign = code >> (codes.bits - 1), size = code & ((1U << (codes.bits - 1)) - 1);
    return bit_cast<float>(sign << 31 | size << (kMantissaBits - mantissa)) *
           bit_cast<float>((254 - bias) << kMantissaBits);
  }
};

constexpr Element narrow_float(int exponent, int mantissa, float largest) {
  return {Element::Kind::kNarrowFloat,
          {1 + exponent + mantissa, true},
          mantissa,
          (1 << (exponent - 1)) - 1,
          largest};
}

// Where a block's scale comes from: the caller, its range, OCP MX's power of two, or NVFP4's E4M3
// multiple of the caller's scale.
enum class ScaleRule : uint8_t { kGiven, kRange, kMx, kNv };

// Quantises contiguous values [rows, depth].
struct BlockQuantiseProblem {
  const void* values;
  Dtype dtype;
  int64_t rows, depth, block, blocks;
  Element element;
  ScaleRule rule;
  bool is_asymmetric;
  Scales given;  // by row and block
  void* codes;
  float* scales;         // [rows, blocks]; NaN for a block that holds NaN or Inf
  int32_t* zero_points;  // likewise, or null

  // A team of `lanes` threads shares block number `index`. `greatest` gives all of them the
  // greatest of their arguments.
  template <class Real, class Greatest>
  AL_HOST_DEVICE void quantise(int64_t index, int lane, int lanes, const Greatest& greatest) const {
    const int64_t row = index / blocks, own = index - row * blocks;
    const int64_t start = row * depth + own * block;
    const int count = static_cast<int>(lesser(block, depth - own * block));
    const Real* from = static_cast<const Real*>(values) + start;
    float below = 0, above = 0;
    for (int i = lane; i < count; i += lanes) {
      const auto value = static_cast<float>(from[i]);
      below = greater(below, -value);
      above = greater(above, is_finite(value) ? value : bit_cast<float>(kInfinityBits));
    }
    below = greatest(below);
    above = greatest(above);
    const bool is_valid = is_finite(above);
    const Fit fit = is_valid ? fitted(below, above, row, own) : Fit{};
    if (lane == 0) {
      scales[index] = is_valid ? fit.params.scale : bit_cast<float>(kNanBits);
      if (zero_points) zero_points[index] = fit.params.zero_point;
    }

    const Element format = element;
    const auto write = [&](auto* to, const auto& code_of) {
      for (int i = lane; i < count; i += lanes) {
        to[i] = code_of(is_valid ? static_cast<float>(from[i]) : 0);
      }
    };
    const auto zero = static_cast<float>(fit.params.zero_point);
    const auto lowest = static_cast<float>(format.codes.lowest());
    const auto highest = static_cast<float>(format.codes.highest());
    const auto integer = [=](float value) {
      constexpr float kRounder = 0x1.8p23F;  // Floats near it are consecutive whole numbers.
      const float steps = lesser(greater(value / fit.divisor, lowest - zero), highest - zero);
      return bit_cast<int>(steps + kRounder) - bit_cast<int>(kRounder - zero);
    };
    auto* bytes = static_cast<uint8_t*>(codes) + start;
    if (format.bytes() == 2) {
      write(static_cast<uint16_t*>(codes) + start, integer);
    } else if (format.kind == Element::Kind::kInteger) {
      write(bytes, integer);
    } else if (rule == ScaleRule::kNv) {
      write(bytes, [=](float value) { return format.pattern(value * fit.factor); });
    } else {
      write(bytes, [=](float value) { return format.pattern(value / fit.divisor); });
    }
  }

  struct Fit {
    QuantParams params;
    float divisor = 1, factor = 1;  // NVFP4 multiplies its values, and all others divide them.
  };

  AL_HOST_DEVICE Fit fitted(float below, float above, int64_t row, int64_t own) const {
    constexpr float kSmallestNormal = 0x1p-126F;
    const float size = greater(below, above);
    const bool is_integer = element.kind == Element::Kind::kInteger;
    if (rule == ScaleRule::kMx) {
      const int most = is_integer ? 0 : (bit_cast<int>(element.largest) >> kMantissaBits) - 127;
      const int exponent = (bit_cast<int>(size) >> kMantissaBits) - most;
      const float unit = is_integer ? 0x1p-6F : 1;
      const float power = bit_cast<float>(greater(exponent, 1) << kMantissaBits) * unit;
      return {{exponent < 1 ? power / 2 : power}, power};
    }
    if (rule == ScaleRule::kNv) {
      constexpr Element kE4M3 = narrow_float(4, 3, 448);
      const float outer = given.at(row, own).scale;
      const float inner =
          kE4M3.value(kE4M3.pattern(greater(size / element.largest / outer, 0x1p-6F)));
      return {{inner * outer}, 1, 1 / outer / inner};
    }
    QuantParams params;
    if (rule == ScaleRule::kGiven) {
      params = given.at(row, own);
    } else if (is_integer) {
      params = QuantParams::fit({-below, above}, element.codes, is_asymmetric);
    } else {
      params.scale = greater(size / element.largest, kSmallestNormal);
    }
    return {params, params.scale};
  }
};

// Adds the sums [blocks, groups, rows, columns] of some blocks to total[groups, rows, columns].
struct BlockAddProblem {
  const void* sums;
  bool is_integer;                   // int32, or else float32
  const float *x_scales, *w_scales;  // [blocks, groups, rows] and [blocks, groups, columns]
  float* total;
  int64_t blocks, groups, rows, columns;
};

// The one rounding by which a block joins the blocks before it.
AL_HOST_DEVICE float add_block(float total, float sum, float x_scale, float w_scale) {
  return fmaf(sum, rounded_product(x_scale, w_scale), total);
}

}  // namespace approx
