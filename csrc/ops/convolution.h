// From a convolution's arguments to its Contraction.
#pragma once

#include "ops/operands.h"

namespace approx::ops {

// Each list is (height, width).
struct WindowArguments {
  const Integers &stride, &dilation, &padding_before, &padding_after;
  int64_t groups;
  bool channels_last;
};

// Adds the axes, the scales, the bias and the output's strides to a started contraction. `bias`
// may be replaced by a copy, which must outlive the contraction.
void describe_convolution(Contraction& contraction, const OperandArguments& input,
                          const OperandArguments& weight, OptionalTensor& bias,
                          const WindowArguments& window);

// An uninitialised tensor with the shape and the strides of that output.
Tensor allocate_output(const Contraction& contraction, const Tensor& like, ScalarType dtype);

}  // namespace approx::ops
