#include <algorithm>

#include "ops/convolution.h"
#include "ops/run.h"

namespace approx::ops {
namespace {

void check_shapes(const Tensor& x, const Tensor& w, int64_t groups) {
  if (x.dim() != 4 || w.dim() != 4 || w.numel() == 0) {
    reject("the input has shape ", shape_of(x), " and the weight ", shape_of(w),
           ", expected [B, C, H, W] and a non-empty [N, C / groups, kH, kW]; reshape them");
  }
  if (groups < 1 || w.size(0) % groups != 0) {
    reject("groups is ", groups, "; choose a divisor of the ", w.size(0), " output channels");
  }
  if (x.size(1) != w.size(1) * groups) {
    reject("the input has ", x.size(1), " channels, but a weight of ", w.size(1),
           " channels a group with groups=", groups, " takes ", w.size(1) * groups,
           "; put the channels right after the batch dimension");
  }
}

WindowAxis window_axis(Axis& axis, int64_t taps, int64_t stride, int64_t dilation, int64_t before,
                       int64_t after) {
  if (stride < 1 || dilation < 1 || before < 0 || after < 0) {
    reject("got stride ", stride, ", dilation ", dilation, " and padding (", before, ", ", after,
           "); the first two must be positive and the padding not negative");
  }
  int64_t padded = 0, reach = 0;
  if (__builtin_add_overflow(before, after, &padded) ||
      __builtin_add_overflow(padded, axis.size, &padded) ||
      __builtin_mul_overflow(taps - 1, dilation, &reach) || reach == INT64_MAX) {
    reject("a dilation of ", dilation, " with padding (", before, ", ", after,
           ") spans more than 2^63 pixels; use smaller ones");
  }
  if (padded <= reach) {
    reject("the kernel spans ", reach + 1, " pixels, but the padded input has only ", padded,
           "; use a larger input or more padding");
  }
  const int64_t outputs = (padded - reach - 1) / stride + 1;
  if (taps == 1 && before == 0) {  // Pixels that are stepped over need no codes.
    const int64_t step = std::clamp<int64_t>(axis.size, 1, stride);
    axis = {ceil_div(axis.size, step), axis.stride * step};
    return {outputs, 1, 1};
  }
  // A step that is never taken may be of any size.
  return {outputs, outputs > 1 ? stride : 1, taps > 1 ? dilation : 1};
}

// Splits an axis into groups and what each group holds.
void split(Axis whole, int64_t groups, Axis& group, Axis& within) {
  within = {whole.size / groups, whole.stride};
  group = {groups, within.size * whole.stride};
}

// Where windows lie side by side and channels are last, each row of a window is one wide pixel. A
// ViT's three channels are then not padded to a whole vector.
void merge_window_rows(Contraction& p) {
  const int64_t taps = p.w.x.size, channels = p.x.channel.size;
  const auto is_one_run = [&](const Source& s) {
    return s.x.stride == channels * s.channel.stride;
  };
  if (taps == 1 || p.width.stride != taps || p.width.dilation != 1 || p.x.left != 0 ||
      p.padded_width() > p.x.x.size || p.x.group.size != 1 || !is_one_run(p.x) ||
      !is_one_run(p.w) || p.multiplier.spec.is_float() || !p.accumulator.is_exact()) {
    return;
  }
  p.x.channel.size = p.w.channel.size = channels * taps;
  p.x.x = {p.width.outputs, p.x.x.stride * taps};
  p.w.x = {};
  p.width.stride = 1;
}

}  // namespace

void describe_convolution(Contraction& contraction, const OperandArguments& input,
                          const OperandArguments& weight, OptionalTensor& bias,
                          const WindowArguments& window) {
  Contraction& p = contraction;
  const Tensor &x = input.values, &w = weight.values;
  const auto& [stride, dilation, padding_before, padding_after, groups, channels_last] = window;
  check_shapes(x, w, groups);
  for (const Integers* pair : {&stride, &dilation, &padding_before, &padding_after}) {
    if (pair->size() != 2)
      reject("a stride, dilation or padding has ", pair->size(),
             " numbers, expected (height, width)");
  }
  const int64_t images = x.size(0), channels = w.size(0), columns = channels / groups;

  split(axis_of(x, 1), groups, p.x.group, p.x.channel);
  p.x.image = axis_of(x, 0);
  p.x.y = axis_of(x, 2);
  p.x.x = axis_of(x, 3);
  p.x.top = padding_before[0];
  p.x.left = padding_before[1];
  split(axis_of(w, 0), groups, p.w.group, p.w.image);
  p.w.channel = axis_of(w, 1);
  p.w.y = axis_of(w, 2);
  p.w.x = axis_of(w, 3);
  p.height =
      window_axis(p.x.y, p.w.y.size, stride[0], dilation[0], padding_before[0], padding_after[0]);
  p.width =
      window_axis(p.x.x, p.w.x.size, stride[1], dilation[1], padding_before[1], padding_after[1]);

  check_sizes(p);
  merge_window_rows(p);

  p.bias = bias_of(bias, channels, x);
  p.bias.group_stride = columns;

  const int64_t pixels = p.height.outputs * p.width.outputs;
  p.out.column_stride = channels_last ? 1 : pixels;
  p.out.pixel_stride = channels_last ? channels : 1;
  p.out.group_stride = columns * p.out.column_stride;
  p.out.image_stride = channels * pixels;
  if (images == 0) return;
  p.x.scales = input.scales(1, images);
  p.w.scales = weight.scales(groups, columns);
}

Tensor allocate_output(const Contraction& contraction, const Tensor& like, ScalarType dtype) {
  const Contraction& p = contraction;
  const int64_t sizes[] = {p.x.image.size, p.w.group.size * p.w.image.size, p.height.outputs,
                           p.width.outputs};
  const int64_t strides[] = {p.out.image_stride, p.out.column_stride,
                             p.width.outputs * p.out.pixel_stride, p.out.pixel_stride};
  return allocate(like, dtype, sizes, strides);
}

Tensor conv2d(const Tensor& x, const OptionalTensor& x_scale, const OptionalTensor& x_zero_point,
              const std::string& x_format, const Tensor& w, const OptionalTensor& w_scale,
              const OptionalTensor& w_zero_point, const std::string& w_format,
              const OptionalTensor& bias, const Tensor& data, const std::string& spec,
              int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
              ScalarType dtype, const Integers& stride, const Integers& dilation,
              const Integers& padding_before, const Integers& padding_after, int64_t groups,
              bool channels_last) {
  const OperandArguments input{"the input", x, x_scale, x_zero_point, x_format};
  const OperandArguments weight{"the weight", w, w_scale, w_zero_point, w_format};
  Contraction p = start_contraction(input, weight, data, spec, dtype);
  set_accumulator(p, accumulator, adder, kernel, x);
  if (p.out.dtype == Dtype::Int32) reject("a convolution's raw sums are torch.int64; ask for that");
  OptionalTensor bias_values = bias;
  describe_convolution(p, input, weight, bias_values,
                       {stride, dilation, padding_before, padding_after, groups, channels_last});
  Tensor out = allocate_output(p, x, dtype);
  if (out.numel() == 0) return out;
  p.out.data = out.mutable_data_ptr();
  run(p, kernel_of(kernel), x);
  return out;
}

}  // namespace approx::ops
