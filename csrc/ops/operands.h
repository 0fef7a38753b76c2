// The checks that linear layers and convolutions share.
#pragma once

#include "ops/contraction.h"
#include "ops/ops.h"

namespace approx::ops {

Kernel kernel_of(int64_t kernel);

// A product with its multiplier, its sources' data and formats, and its output's dtype. The caller
// adds the axes, ranges and bias.
Contraction start_contraction(const Tensor& x, const OptionalTensor& x_range, const Tensor& w,
                              const OptionalTensor& w_range, const Tensor& data,
                              const std::string& spec, ScalarType dtype);

// Checks a bias of `count` values and makes it contiguous.
Bias bias_of(OptionalTensor& bias, int64_t count, const Tensor& input);

}  // namespace approx::ops
