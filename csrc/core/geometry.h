// Where values and codes lie in memory.
//
// Every product is a grouped convolution. A linear layer has 1 x 1 images, one to a row, and a
// batched matrix product has one group to a matrix. The weights are images too: one to a column,
// with a pixel for each tap.
#pragma once

#include "core/dtype.h"
#include "core/float_format.h"
#include "core/quantiser.h"

namespace approx {

// Divides any int in [0, 2^31) by a multiplication and a shift: a GPU has no integer divider.
class Divisor {
 public:
  AL_HOST_DEVICE Divisor(int64_t divisor = 1) : value_(static_cast<int>(divisor)) {
    while (int64_t{1} << shift_ < divisor) ++shift_;
    const uint64_t excess = (uint64_t{1} << shift_) - divisor;
    if (excess != 0) magic_ = static_cast<uint32_t>((excess << 32) / divisor + 1);
  }

  AL_HOST_DEVICE int value() const { return value_; }

  struct Result {
    int quotient, remainder;
  };

  AL_HOST_DEVICE Result divide(int n) const {
    const auto dividend = static_cast<uint32_t>(n);
    const auto high = static_cast<uint32_t>(uint64_t{dividend} * magic_ >> 32);
    const auto quotient = static_cast<int>((high + dividend) >> shift_);
    return {quotient, n - quotient * value_};
  }

 private:
  int value_, shift_ = 0;
  uint32_t magic_ = 0;
};

struct Axis {
  int64_t size = 1, stride = 0;
};

// A caller's tensor, with any strides: real values, or codes already.
struct Source {
  const void* data = nullptr;
  Dtype dtype = Dtype::Float32;
  Axis group, image, channel, y, x;
  int64_t top = 0, left = 0;  // rows and columns of zero padding before the first pixel
  Scales scales;
  CodeFormat format;
  FloatFormat rounding{};  // exists when the values are rounded to a multiplier's format

  AL_HOST_DEVICE bool has_zero_point() const { return scales.zero_points != nullptr; }
  AL_HOST_DEVICE bool needs_quantising() const { return scales.data && is_float(dtype); }

  // The index of channel 0 of a pixel of the padded image, or -1 in the padding.
  AL_HOST_DEVICE int64_t locate(int64_t g, int64_t i, int64_t row, int64_t column) const {
    row -= top;
    column -= left;
    if (row < 0 || row >= y.size || column < 0 || column >= x.size) return -1;
    return g * group.stride + i * image.stride + row * y.stride + column * x.stride;
  }
};

// Codes as kernels read them: [group][channel / block][pixel][channel % block]. Pixels run over
// all images with their zero padding written out, so no kernel tests a border. Channels are padded
// for alignment; those extra codes hold anything and must contribute nothing.
struct Codes {
  const void* data = nullptr;
  int64_t group_stride = 0;
  int pixels = 0;
  int block = 1;  // the padded channel count when channels are last

  template <class Code>
  AL_HOST_DEVICE const Code* of_group(int group) const {
    return static_cast<const Code*>(data) + group * group_stride;
  }
};

// Which pixels a row of the product reads: first_pixel(row) + tap_pixel(tap) for every tap.
struct Window {
  Divisor out_pixels, out_width, kernel_width;
  int taps = 1;
  int image_pixels = 1;                // of one padded image
  int step_y = 1, step_x = 1;          // in pixels, between neighbouring outputs
  int tap_step_y = 1, tap_step_x = 1;  // in pixels, between neighbouring taps

  AL_HOST_DEVICE int first_pixel(int row) const {
    const auto image = out_pixels.divide(row);
    const auto y = out_width.divide(image.remainder);
    return image.quotient * image_pixels + y.quotient * step_y + y.remainder * step_x;
  }

  AL_HOST_DEVICE int tap_pixel(int tap) const {
    const auto y = kernel_width.divide(tap);
    return y.quotient * tap_step_y + y.remainder * tap_step_x;
  }

  // The window of the weights, whose row n reads pixels n * taps to (n + 1) * taps.
  AL_HOST_DEVICE static Window consecutive(int taps) {
    Window window;
    window.taps = window.image_pixels = taps;
    return window;
  }
};

}  // namespace approx
