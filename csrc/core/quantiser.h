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
};

// Ranges by group and image. Both strides are zero when one range serves the whole tensor.
struct Ranges {
  const Range* data = nullptr;
  int64_t group_stride = 0, image_stride = 0;

  AL_HOST_DEVICE const Range* at(int64_t group, int64_t image) const {
    return data + group * group_stride + image * image_stride;
  }
};

struct Quantiser {
  float scale;
  float zero = 0, lowest, highest;  // whole numbers

  // A NaN in the range reaches the scale, and so every output that uses it.
  AL_HOST_DEVICE Quantiser(Range range, CodeFormat format)
      : lowest(static_cast<float>(format.lowest())), highest(static_cast<float>(format.highest())) {
    constexpr float kSmallestNormal = 0x1p-126F;
    const float below = range.lo > 0 ? 0 : -range.lo, above = range.hi < 0 ? 0 : range.hi;
    const float magnitude = below > above || below != below ? below : above;
    scale = (format.is_signed ? magnitude : above + below) / highest;
    if (scale < kSmallestNormal) scale = kSmallestNormal;
    const bool is_usable = is_finite(scale);
    if (!format.is_signed && is_usable && below > 0) zero = lesser(rintf(below / scale), highest);

    // A power of two changes no quotient, and keeps divide() clear of overflow and underflow.
    boost_ = scale < 0x1p-60F ? 0x1p64F : scale > 0x1p60F ? 0x1p-64F : 1;
    divisor_ = is_usable ? scale * boost_ : 1;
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
