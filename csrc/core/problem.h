// The plain structs that kernels take. Every count in them is positive and below 2^31.
#pragma once

#include "core/epilogue.h"

namespace approx {

// out[g][m][n] = epilogue(sum over taps and channels of multiplier(x, w)).
struct Problem {
  int groups, rows, columns;
  int channels, padded_channels;
  Window window;
  Codes x, w;  // pixel n * taps + tap of w belongs to column n
  Epilogue epilogue;
  Accumulator accumulator{};  // exact, except for the ordered kernel

  AL_HOST_DEVICE int64_t depth() const { return int64_t{window.taps} * channels; }
  AL_HOST_DEVICE int padded_depth() const { return window.taps * padded_channels; }

  // The same outputs with the weights as rows. Row m must read pixel m alone.
  AL_HOST_DEVICE Problem swapped() const {
    Epilogue turned = epilogue;
    turned.rows = epilogue.columns;
    turned.columns = epilogue.rows;
    return {groups, columns, rows, channels, padded_channels, Window{}, w, x, turned};
  }
};

// Where the range of each row goes: as it is, and as the QuantParams that fit it.
struct RangeOutput {
  Range* ranges = nullptr;
  float* scales = nullptr;
  int32_t* zero_points = nullptr;  // null for a symmetric format
  CodeFormat format{};
  // If there is one, the only row moves this towards its range, and the scale fits the result.
  Range* average = nullptr;
  float momentum = 0;

  AL_HOST_DEVICE void write(int64_t row, Range range) const {
    if (ranges) ranges[row] = range;
    if (average) range = *average = average->moved(range, momentum);
    if (!scales) return;
    const QuantParams params = QuantParams::fit(range, format, zero_points != nullptr);
    scales[row] = params.scale;
    if (zero_points) zero_points[row] = params.zero_point;
  }

  RangeOutput from(int64_t row) const {
    const auto skip = [row](auto* data) { return data ? data + row : nullptr; };
    return {skip(ranges), skip(scales), skip(zero_points), format, average, momentum};
  }
};

// The least and greatest finite value, widened to hold 0, of each row of a dense matrix.
// Its sizes alone may pass 2^31, and a row may be empty.
struct RangeProblem {
  const void* values;
  Dtype dtype;
  int64_t rows, length;
  RangeOutput out;
  int parts = 1;  // A GPU cuts a long row into so many, and writes them to out[row][part].
  // A GPU can go on to quantise whole rows to bytes. One with NaN or Inf then gets a scale of NaN.
  uint8_t* codes = nullptr;
};

// One byte for each part of an encoding, set when that part met NaN or Inf. Every byte is written,
// so nothing has to clear them first.
constexpr int kFlagBytes = 2048;

// Lays a source out as Codes. Real values with scales are quantised, and the padding takes the
// zero point. Anything else is rounded or copied, and the padding takes zero bits.
struct EncodeProblem {
  Source source;
  int height, width;  // of a padded image; may end before the source does
  int padded_channels, block;
  int code_bytes;
  void* out;
  uint8_t* flags;  // may be null

  AL_HOST_DEVICE int pixels() const { return static_cast<int>(source.image.size) * height * width; }
};

// A code cannot hold NaN or Inf. This pass follows a product and, if a flag is set, writes NaN to
// the outputs that read one.
struct PoisonProblem {
  struct Operand {
    Source source;
    const uint8_t* flags;  // null when it was not quantised
    Window window;
    Divisor image_pixels, width;  // of a padded image

    AL_HOST_DEVICE bool is_finite_at(int group, int line, int tap, int channel) const {
      const auto image = image_pixels.divide(window.first_pixel(line) + window.tap_pixel(tap));
      const auto y = width.divide(image.remainder);
      const int64_t at = source.locate(group, image.quotient, y.quotient, y.remainder);
      return at < 0 || is_finite(load_real<float>(source.data, source.dtype,
                                                  at + channel * source.channel.stride));
    }
  };

  Operand x, w;
  Epilogue epilogue;
};

}  // namespace approx
