// Runs of the operators of ops.h, each as one call, since a training step waits for the host.
#pragma once

#include "ops/ops.h"

namespace approx::ops {

// Fits the scales of both operands, and gives conv2d of them, or linear if there is no stride. Then
// come the scales of x and of w, and the zero points of those that are asymmetric. Stored `ranges`
// decide the scale of x, after they have followed it by `momentum`.
std::vector<Tensor> fit_and_multiply(const Tensor& x, const Tensor& w, const OptionalTensor& bias,
                                     const OptionalTensor& ranges, double momentum,
                                     const std::string& x_format, bool x_asymmetric, bool x_per_row,
                                     const std::string& w_format, bool w_asymmetric, bool w_per_row,
                                     const Tensor& data, const std::string& spec, int64_t kernel,
                                     const std::string& accumulator, const OptionalTensor& adder,
                                     ScalarType dtype, const Integers& stride,
                                     const Integers& dilation, const Integers& padding_before,
                                     const Integers& padding_after, int64_t groups,
                                     bool channels_last);

// What the codes of both operands stand for, in `dtype` and in the operands' layouts.
std::vector<Tensor> dequantize_both(const Tensor& x, const Tensor& x_scale,
                                    const OptionalTensor& x_zero_point, const Tensor& w,
                                    const Tensor& w_scale, const OptionalTensor& w_zero_point,
                                    const std::string& x_format, const std::string& w_format,
                                    ScalarType dtype);

// Zeroes the gradients where their operands clip.
void mask_both(const Tensor& x, const Tensor& x_scale, const OptionalTensor& x_zero_point,
               const Tensor& w, const Tensor& w_scale, const OptionalTensor& w_zero_point,
               const std::string& x_format, const std::string& w_format,
               const OptionalTensor& x_grad, const Tensor& w_grad);

}  // namespace approx::ops
