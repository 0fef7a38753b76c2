// A whole product, of any size and with any strides, as an operator hands it over.
#pragma once

#include <array>

#include "accumulator/summation.h"
#include "core/problem.h"
#include "core/shape.h"
#include "multiplier/multiplier.h"

namespace approx {

// How the window moves along one axis of the image.
struct WindowAxis {
  int64_t outputs = 1, stride = 1, dilation = 1;

  // The padded pixels that its outputs read.
  int64_t span(int64_t taps) const { return (outputs - 1) * stride + (taps - 1) * dilation + 1; }
};

struct Output {
  void* data = nullptr;
  Dtype dtype = Dtype::Int32;
  int64_t group_stride = 0, image_stride = 0, column_stride = 0, pixel_stride = 0;
};

struct Bias {
  const void* data = nullptr;
  Dtype dtype = Dtype::Float32;
  int64_t group_stride = 0;
};

// The limit on bytes of codes and on outputs that lets kernels index with 32 bits.
constexpr int64_t kLargestCount = int64_t{1} << 30;

struct Contraction {
  Multiplier multiplier;
  Source x, w;
  WindowAxis height, width;
  Output out;
  Bias bias;
  Accumulator accumulator;
  bool is_always_ordered = false;  // even where the order cannot matter

  int64_t padded_height() const { return height.span(w.y.size); }
  int64_t padded_width() const { return width.span(w.x.size); }
  int code_bytes() const {
    const Spec& spec = multiplier.spec;
    if (spec.is_function()) return spec.function_code_bytes();
    return spec.is_float() ? size_of(x.dtype) : 1;
  }

  Summation summation() const;
  Shape shape() const;

  // These two need counts within kLargestCount.
  Window window() const;
  Epilogue epilogue() const;

  // Moves the output and the input's scales on by `count` images.
  void skip_images(int64_t count);

  // Two products that together are this one. There must be at least two of the thing to split.
  using Halves = std::array<Contraction, 2>;
  Halves split_groups() const;
  Halves split_rows() const;
  Halves split_columns() const;
};

}  // namespace approx
