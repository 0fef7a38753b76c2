// The arithmetic between real values and codes.
#pragma once

#include "core/dtype.h"

namespace approx {

struct CodeFormat {
  int bits = 8;
  bool is_signed = true;

  AL_HOST_DEVICE int lowest() const { return is_signed ? -(1 << (bits - 1)) : 0; }
  AL_HOST_DEVICE int highest() const { return lowest() + (1 << bits) - 1; }
  bool operator==(const CodeFormat&) const = default;
};

struct Range {
  float lo, hi;

  // As torch.lerp. Nothing but NaN, Inf and 0 has the range (0, 0), which tells of no scale.
  AL_HOST_DEVICE Range moved(Range target, float share) const {
    if (target.lo == 0 && target.hi == 0) return *this;
    const Range start = share < 0.5F ? *this : target;
    const float step = share < 0.5F ? share : share - 1;
    return {fmaf(step, target.lo - lo, start.lo), fmaf(step, target.hi - hi, start.hi)};
  }
};

// value = scale * (code - zero_point)
struct QuantParams {
  float scale = 1;
  int32_t zero_point = 0;

  // Spreads a range, widened to hold 0, over the codes. A NaN in the range reaches the scale.
  AL_HOST_DEVICE static QuantParams fit(Range range, CodeFormat format, bool is_asymmetric) {
    constexpr float kSmallestNormal = 0x1p-126F;
    const float below = range.lo > 0 ? 0 : -range.lo, above = range.hi < 0 ? 0 : range.hi;
    const float magnitude = (format.is_signed && below > above) || below != below ? below : above;
    const auto steps = static_cast<float>(format.highest() - (is_asymmetric ? format.lowest() : 0));
    float scale = (is_asymmetric ? above + below : magnitude) / steps;
    if (scale < kSmallestNormal) scale = kSmallestNormal;
    if (!is_asymmetric) return {scale, 0};
    const float above_lowest = is_finite(scale) ? lesser(rintf(below / scale), steps) : 0;
    return {scale, format.lowest() + static_cast<int32_t>(above_lowest)};
  }
};

// An operand's QuantParams by group and image. Both strides are zero when one serves all of it.
struct Scales {
  const float* data = nullptr;           // null when the operand is not scaled
  const int32_t* zero_points = nullptr;  // null when all are zero
  int64_t group_stride = 0, image_stride = 0;

  AL_HOST_DEVICE int64_t index(int64_t group, int64_t image) const {
    return group * group_stride + image * image_stride;
  }

  AL_HOST_DEVICE QuantParams at(int64_t group, int64_t image) const {
    const int64_t i = index(group, image);
    return {data[i], zero_points ? zero_points[i] : 0};
  }

  // Those of the part of the operand that starts at this group and image.
  AL_HOST_DEVICE Scales from(int64_t group, int64_t image) const {
    const int64_t i = index(group, image);
    return {data ? data + i : nullptr, zero_points ? zero_points + i : nullptr, group_stride,
            image_stride};
  }
};

struct Quantiser {
  float scale;
  float zero, lowest, highest;  // whole numbers

  // A scale of NaN or Inf still gives codes in range. It reaches the outputs in the epilogue.
  AL_HOST_DEVICE Quantiser(QuantParams params, CodeFormat format)
      : scale(params.scale),
        zero(static_cast<float>(params.zero_point)),
        lowest(static_cast<float>(format.lowest())),
        highest(static_cast<float>(format.highest())) {
    // A power of two changes no quotient, and keeps divide() clear of overflow and underflow.
    boost_ = scale < 0x1p-60F ? 0x1p64F : scale > 0x1p60F ? 0x1p-64F : 1;
    divisor_ = is_finite(scale) ? scale * boost_ : 1;
    reciprocal_ = 1 / divisor_;
  }

  // NaN becomes the lowest code. Its outputs are overwritten with NaN afterwards.
  AL_HOST_DEVICE int code(float value) const { return nearest(value, lowest, highest); }

  AL_HOST_DEVICE bool clips(float value) const {
    return value == value && nearest(value, lowest - 1, highest + 1) != code(value);
  }

 private:
  // Free of branches and conversions, so that a CPU vectorises it and a GPU stays memory-bound.
  AL_HOST_DEVICE int nearest(float value, float least, float greatest) const {
    constexpr float kRounder = 0x1.8p23F;  // Floats near it are consecutive whole numbers.
    const float clamped =
        clamp(value * boost_, (least - zero) * divisor_, (greatest - zero) * divisor_);
    return bit_cast<int>(divide(clamped) + kRounder) - bit_cast<int>(kRounder - zero);
  }

#ifdef __CUDA_ARCH__
  __device__ static float clamp(float value, float lo, float hi) {
    return fminf(fmaxf(value, lo), hi);
  }

  // One correction makes the product with a correctly rounded reciprocal the correctly rounded
  // quotient. A GPU's own division does the same, but finds the reciprocal every time.
  __device__ float divide(float value) const {
    const float estimate = value * reciprocal_;
    return fmaf(fmaf(-estimate, divisor_, value), reciprocal_, estimate);
  }
#else
  static float clamp(float value, float lo, float hi) { return lesser(hi, greater(lo, value)); }
  float divide(float value) const { return value / divisor_; }
#endif

  float boost_, divisor_, reciprocal_;
};

}  // namespace approx
