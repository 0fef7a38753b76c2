// From the operators' arguments to checked operands.
#pragma once

#include "core/kernel.h"
#include "ops/contraction.h"
#include "ops/ops.h"

namespace approx::ops {

// The four arguments that make an operand (see ops.h).
struct OperandArguments {
  const char* name;
  const Tensor& values;
  const OptionalTensor &scale, &zero_point;
  const std::string& format;

  // Checks that there is one scale, or one for each image of each group.
  Scales scales(int64_t groups, int64_t images) const;
};

Multiplier multiplier_of(const Tensor& data, const std::string& text, const Tensor& input);
Kernel kernel_of(int64_t kernel);
CodeFormat format_of(const std::string& name);

// A contraction with its multiplier, its sources' data and formats, and its output's dtype. The
// caller adds the axes, scales and bias.
Contraction start_contraction(const OperandArguments& input, const OperandArguments& weight,
                              const Tensor& data, const std::string& spec, ScalarType dtype);

// Gives a started contraction its accumulator.
void set_accumulator(Contraction& contraction, const std::string& accumulator,
                     const OptionalTensor& adder, int64_t kernel, const Tensor& input);

// Checks a bias of `count` values and makes it contiguous.
Bias bias_of(OptionalTensor& bias, int64_t count, const Tensor& input);

}  // namespace approx::ops
