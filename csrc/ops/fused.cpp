// The layer of a fused model: a convolution with a tail.
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "cuda/scratch.h"
#include "ops/convolution.h"
#include "ops/run.h"

namespace approx::ops {
namespace {

Contraction describe(const OperandArguments& input, const OperandArguments& weight,
                     OptionalTensor& bias, const Tensor& data, const std::string& spec,
                     ScalarType dtype, const WindowArguments& window) {
  Contraction p = start_contraction(input, weight, data, spec, dtype);
  if (p.multiplier.spec.is_float() || !is_float(p.out.dtype) || p.out.dtype == Dtype::Float64 ||
      !window.channels_last) {
    reject(
        "a fused layer takes an integer multiplier, and gives floats of 16 or 32 bits with their "
        "channels last");
  }
  describe_convolution(p, input, weight, bias, window);
  return p;
}

Activation activation_of(const std::string& name, const std::vector<double>& numbers) {
  constexpr const char* kNames[] = {"clamp", "hardswish", "gate"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == std::end(kNames) || numbers.size() > Activation::kNumbers) {
    reject("the activation is '", name, "' with ", numbers.size(),
           " numbers, expected clamp, hardswish or gate with at most ", Activation::kNumbers);
  }
  Activation activation{.kind = static_cast<Activation::Kind>(found - std::begin(kNames))};
  std::ranges::transform(numbers, std::begin(activation.numbers),
                         [](double number) { return static_cast<float>(number); });
  return activation;
}

// The residual, or a copy of it, with the output's layout.
Tensor laid_out(const Tensor& residual, const Contraction& p, const Tensor& x, ScalarType dtype) {
  check_same_device(residual, "the residual", x);
  check_readable(residual, "the residual");
  const Axis axes[] = {{p.x.image.size, p.out.image_stride},
                       {p.out.pixel_stride, 1},
                       {p.height.outputs, p.width.outputs * p.out.pixel_stride},
                       {p.width.outputs, p.out.pixel_stride}};
  if (residual.scalar_type() != dtype ||
      !std::ranges::equal(residual.sizes(), axes, {}, {}, &Axis::size)) {
    reject("the residual is ", name_of(residual.scalar_type()), " of shape ", shape_of(residual),
           ", expected the output's dtype and shape");
  }
  const auto matches = [](int64_t stride, Axis axis) {
    return axis.size == 1 || stride == axis.stride;
  };
  if (std::ranges::equal(residual.strides(), axes, matches) &&
      reinterpret_cast<uintptr_t>(residual.const_data_ptr()) % 16 == 0) {
    return residual;
  }
  Tensor copy = allocate_output(p, x, dtype);
  return torch::stable::copy_(copy, residual);
}

// The terms' first dimension is their tile.
ExpandedWeights checked_terms(const OptionalTensor& terms, const Contraction& p, const Tensor& x) {
  if (!terms || terms->numel() == 0) return {};
  check_same_device(*terms, "the expanded weight", x);
  check_readable(*terms, "the expanded weight");
  Shape shape = p.shape();
  shape.expanded_tile = terms->dim() == 2 && terms->size(0) == 64 ? 64 : 128;
  if (terms->scalar_type() != ScalarType::Byte || !terms->is_contiguous() ||
      reinterpret_cast<uintptr_t>(terms->const_data_ptr()) % 16 != 0 ||
      terms->numel() != cuda::expanded_weight_bytes(shape, p.multiplier.spec)) {
    reject("the expanded weight has shape ", shape_of(*terms),
           ", which does not suit this weight and multiplier; fuse the model again");
  }
  return {terms->const_data_ptr(), shape.expanded_tile};
}

}  // namespace

std::vector<Tensor> fused(
    const Tensor& x, const OptionalTensor& x_scale, const OptionalTensor& x_zero_point,
    const std::string& x_format, const Tensor& w, const OptionalTensor& w_scale,
    const OptionalTensor& w_zero_point, const std::string& w_format, const OptionalTensor& bias,
    const Tensor& data, const std::string& spec, int64_t kernel, const std::string& accumulator,
    const OptionalTensor& adder, ScalarType dtype, const Integers& stride, const Integers& dilation,
    const Integers& padding_before, const Integers& padding_after, int64_t groups,
    bool channels_last, const OptionalTensor& w_terms, const OptionalTensor& residual,
    const std::string& activation, const std::vector<double>& numbers, bool keeps_values,
    const OptionalTensor& out_scale, const OptionalTensor& out_zero_point,
    const std::string& out_format, const Tensor& non_finite) {
  OptionalTensor bias_values = bias;
  Contraction p =
      describe({"the input", x, x_scale, x_zero_point, x_format},
               {"the weight", w, w_scale, w_zero_point, w_format}, bias_values, data, spec, dtype,
               {stride, dilation, padding_before, padding_after, groups, channels_last});
  set_accumulator(p, accumulator, adder, kernel, x);
  check_same_device(non_finite, "non_finite", x);
  if (float_dtype(non_finite, "non_finite") != Dtype::Float32 || non_finite.numel() != 1) {
    reject("non_finite has shape ", shape_of(non_finite), ", expected one float32");
  }
  const Tensor addend = residual ? laid_out(*residual, p, x, dtype) : x;
  Tail tail{.dtype = p.out.dtype,
            .residual = residual ? addend.const_data_ptr() : nullptr,
            .activation = activation_of(activation, numbers),
            .non_finite = static_cast<float*>(non_finite.mutable_data_ptr())};

  std::vector<Tensor> outputs;
  if (keeps_values)
    tail.values = outputs.emplace_back(allocate_output(p, x, dtype)).mutable_data_ptr();
  if (out_scale) {
    tail.format = format_of(out_format);
    if (tail.format.bits > 8) reject("the output is in ", out_format, ", expected at most 8 bits");
    tail.scales =
        OperandArguments{"the output", x, out_scale, out_zero_point, out_format}.scales(1, 1);
    const ScalarType bytes = tail.format.is_signed ? ScalarType::Char : ScalarType::Byte;
    tail.codes = static_cast<uint8_t*>(
        outputs.emplace_back(allocate_output(p, x, bytes)).mutable_data_ptr());
  }
  if (p.x.image.size != 0) run_fused(p, tail, checked_terms(w_terms, p, x), kernel_of(kernel), x);
  return outputs;
}

Tensor expand_weight(const Tensor& x, const OptionalTensor& x_scale,
                     const OptionalTensor& x_zero_point, const std::string& x_format,
                     const Tensor& w, const OptionalTensor& w_scale,
                     const OptionalTensor& w_zero_point, const std::string& w_format,
                     const OptionalTensor& bias, const Tensor& data, const std::string& spec,
                     int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
                     ScalarType dtype, const Integers& stride, const Integers& dilation,
                     const Integers& padding_before, const Integers& padding_after, int64_t groups,
                     bool channels_last) {
  OptionalTensor bias_values = bias;
  Contraction p =
      describe({"the input", x, x_scale, x_zero_point, x_format},
               {"the weight", w, w_scale, w_zero_point, w_format}, bias_values, data, spec, dtype,
               {stride, dilation, padding_before, padding_after, groups, channels_last});
  set_accumulator(p, accumulator, adder, kernel, x);
  return expand_weights(p, kernel_of(kernel), x);
}

}  // namespace approx::ops
