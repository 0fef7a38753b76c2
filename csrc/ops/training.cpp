#include "ops/training.h"

namespace approx::ops {
namespace {

// From what `scales` gives.
struct Fitted {
  OptionalTensor scale, zero_point;

  explicit Fitted(const std::vector<Tensor>& found)
      : scale(found[0]), zero_point(found.size() > 1 ? OptionalTensor(found[1]) : std::nullopt) {}
};

Tensor dequantized(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                   const std::string& format, ScalarType dtype) {
  const std::span<const int64_t> strides{values.strides().data(), values.strides().size()};
  Tensor out = allocate(values, dtype, sizes_of(values),
                        strides.first(is_dense(values) ? strides.size() : 0));
  dequantize(out, values, scale, zero_point, format, std::nullopt);
  return out;
}

}  // namespace

std::vector<Tensor> fit_and_multiply(const Tensor& x, const Tensor& w, const OptionalTensor& bias,
                                     const OptionalTensor& ranges, double momentum,
                                     const std::string& x_format, bool x_asymmetric, bool x_per_row,
                                     const std::string& w_format, bool w_asymmetric, bool w_per_row,
                                     const Tensor& data, const std::string& spec, int64_t kernel,
                                     const std::string& accumulator, const OptionalTensor& adder,
                                     ScalarType dtype, const Integers& stride,
                                     const Integers& dilation, const Integers& padding_before,
                                     const Integers& padding_after, int64_t groups,
                                     bool channels_last) {
  const bool is_linear = stride.empty();
  const auto fit_x = [&] {
    if (x_per_row) return scales(x, is_linear ? x.dim() - 1 : 1, x_format, x_asymmetric);
    if (!ranges || momentum == 0) return scales(ranges ? *ranges : x, 0, x_format, x_asymmetric);
    return followed_scales(*ranges, x, momentum, x_format, x_asymmetric);
  };
  const Fitted of_x(fit_x());
  const Fitted of_w(scales(w, w_per_row ? 1 : 0, w_format, w_asymmetric));
  std::vector<Tensor> outputs{
      is_linear ? linear(x, of_x.scale, of_x.zero_point, x_format, w, of_w.scale, of_w.zero_point,
                         w_format, bias, data, spec, kernel, accumulator, adder, dtype)
                : conv2d(x, of_x.scale, of_x.zero_point, x_format, w, of_w.scale, of_w.zero_point,
                         w_format, bias, data, spec, kernel, accumulator, adder, dtype, stride,
                         dilation, padding_before, padding_after, groups, channels_last)};
  for (const OptionalTensor* each :
       {&of_x.scale, &of_w.scale, &of_x.zero_point, &of_w.zero_point}) {
    if (*each) outputs.push_back(**each);
  }
  return outputs;
}

std::vector<Tensor> dequantize_both(const Tensor& x, const Tensor& x_scale,
                                    const OptionalTensor& x_zero_point, const Tensor& w,
                                    const Tensor& w_scale, const OptionalTensor& w_zero_point,
                                    const std::string& x_format, const std::string& w_format,
                                    ScalarType dtype) {
  return {dequantized(x, x_scale, x_zero_point, x_format, dtype),
          dequantized(w, w_scale, w_zero_point, w_format, dtype)};
}

void mask_both(const Tensor& x, const Tensor& x_scale, const OptionalTensor& x_zero_point,
               const Tensor& w, const Tensor& w_scale, const OptionalTensor& w_zero_point,
               const std::string& x_format, const std::string& w_format,
               const OptionalTensor& x_grad, const Tensor& w_grad) {
  if (x_grad) mask_clipped(*x_grad, x, x_scale, x_zero_point, x_format);
  mask_clipped(w_grad, w, w_scale, w_zero_point, w_format);
}

}  // namespace approx::ops
