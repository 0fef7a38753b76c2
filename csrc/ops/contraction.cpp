#include "ops/contraction.h"

namespace approx {
namespace {

const void* advanced(const void* data, Dtype dtype, int64_t elements) {
  return data ? static_cast<const char*>(data) + elements * size_of(dtype) : nullptr;
}

void skip(Output& out, int64_t elements) {
  out.data = static_cast<char*>(out.data) + elements * size_of(out.dtype);
}

// Leaves the first `count` of an axis to `first`, and the rest to `second`.
void cut(Source& first, Source& second, Axis Source::* axis, int64_t count) {
  (first.*axis).size = count;
  (second.*axis).size -= count;
  second.data = advanced(second.data, second.dtype, count * (second.*axis).stride);
  second.scales =
      axis == &Source::group ? second.scales.from(count, 0) : second.scales.from(0, count);
}

// The larger part of a split, in whole tiles of the kernels where there are several.
int64_t half_of(int64_t count) {
  constexpr int64_t kTile = 128;
  return round_up(ceil_div(count, 2), count > kTile ? kTile : 1);
}

}  // namespace

Summation Contraction::summation() const {
  if (is_always_ordered) return {.ordered = accumulator, .narrowing = {}};
  return simplest_summation(accumulator, multiplier.spec, x.channel.size * w.y.size * w.x.size,
                            x.has_zero_point() || w.has_zero_point());
}

Shape Contraction::shape() const {
  Shape shape;
  shape.groups = x.group.size;
  shape.rows = x.image.size * height.outputs * width.outputs;
  shape.columns = w.image.size;
  shape.channels = x.channel.size;
  shape.taps = w.y.size * w.x.size;
  shape.code_bytes = code_bytes();
  shape.pixels = x.image.size * padded_height() * padded_width();
  shape.rows_are_adjacent = out.column_stride != 1;
  shape.can_swap =
      shape.taps == 1 && padded_height() == height.outputs && padded_width() == width.outputs;
  shape.is_scaled = is_float(out.dtype);
  shape.x_has_zero_point = x.has_zero_point();
  shape.w_has_zero_point = w.has_zero_point();
  const auto [ordered, narrowing] = summation();
  shape.accumulator = ordered;
  shape.is_narrowed = narrowing.exists();
  const bool has_zero_points = x.has_zero_point() || w.has_zero_point();
  shape.has_int64_sums =
      ordered.is_exact()
          ? out.dtype == Dtype::Int64 ||
                needs_int64_sums(multiplier.spec, shape.depth(), has_zero_points)
          : needs_int64_sums(ordered, multiplier.spec, shape.depth(), has_zero_points);
  return shape;
}

Window Contraction::window() const {
  // A step that is never taken may be of any size, so it is left out.
  const auto step = [](int64_t count, int64_t pixels) {
    return count > 1 ? static_cast<int>(pixels) : 0;
  };
  return {.out_pixels = height.outputs * width.outputs,
          .out_width = width.outputs,
          .kernel_width = w.x.size,
          .taps = static_cast<int>(w.y.size * w.x.size),
          .image_pixels = static_cast<int>(padded_height() * padded_width()),
          .step_y = step(height.outputs, height.stride * padded_width()),
          .step_x = step(width.outputs, width.stride),
          .tap_step_y = step(w.y.size, height.dilation * padded_width()),
          .tap_step_x = step(w.x.size, width.dilation)};
}

Epilogue Contraction::epilogue() const {
  const int64_t pixels = height.outputs * width.outputs;
  const OperandParams rows{.count = static_cast<int>(x.image.size * pixels),
                           .per_image = pixels,
                           .group_stride = out.group_stride,
                           .image_stride = out.image_stride,
                           .pixel_stride = out.pixel_stride,
                           .scales = x.scales,
                           .format = x.format,
                           .has_zero_point = x.has_zero_point(),
                           .depth = x.channel.size * w.y.size * w.x.size};
  const OperandParams columns{.count = static_cast<int>(w.image.size),
                              .per_image = 1,
                              .image_stride = out.column_stride,
                              .scales = w.scales,
                              .format = w.format,
                              .has_zero_point = w.has_zero_point(),
                              .bias = bias.data,
                              .bias_dtype = bias.dtype,
                              .bias_group_stride = bias.group_stride};
  return {out.data, out.dtype, rows, columns, summation().narrowing};
}

void Contraction::skip_images(int64_t count) {
  skip(out, count * out.image_stride);
  x.scales = x.scales.from(0, count);
}

Contraction::Halves Contraction::split_groups() const {
  Contraction first = *this, second = *this;
  const int64_t count = ceil_div(x.group.size, 2);
  cut(first.x, second.x, &Source::group, count);
  cut(first.w, second.w, &Source::group, count);
  skip(second.out, count * out.group_stride);
  second.bias.data = advanced(bias.data, bias.dtype, count * bias.group_stride);
  return {first, second};
}

Contraction::Halves Contraction::split_rows() const {
  Contraction first = *this, second = *this;
  const auto split_axis = [&](WindowAxis Contraction::* axis, int64_t& padding, int64_t pixels) {
    const int64_t count = half_of((this->*axis).outputs);
    (first.*axis).outputs = count;
    (second.*axis).outputs -= count;
    padding -= count * (this->*axis).stride;
    skip(second.out, count * pixels * out.pixel_stride);
  };
  if (x.image.size > 1) {
    const int64_t count = half_of(x.image.size);
    cut(first.x, second.x, &Source::image, count);
    skip(second.out, count * out.image_stride);
  } else if (height.outputs > 1) {
    split_axis(&Contraction::height, second.x.top, width.outputs);
  } else {
    split_axis(&Contraction::width, second.x.left, 1);
  }
  return {first, second};
}

Contraction::Halves Contraction::split_columns() const {
  Contraction first = *this, second = *this;
  const int64_t count = half_of(w.image.size);
  cut(first.w, second.w, &Source::image, count);
  skip(second.out, count * out.column_stride);
  second.bias.data = advanced(bias.data, bias.dtype, count);
  return {first, second};
}

}  // namespace approx
