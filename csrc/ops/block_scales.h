// The operators for formats with block scales. An element is named as a format is, as in "e2m1".
#pragma once

#include <vector>

#include "multiplier/spec.h"
#include "ops/tensors.h"

namespace approx::ops {

// The codes of values [rows, K], their scales [rows, blocks], and as many zero points if there are
// any. `rule` is "given", "range", "mx" or "nv". The first and the last read `scale`, which holds
// one number, one a row or one a block.
std::vector<Tensor> quantize_blocks(const Tensor& values, const Tensor& scale,
                                    const OptionalTensor& zero_point, const std::string& element,
                                    int64_t block, const std::string& rule, bool is_asymmetric);

// Adds sums[blocks, G, M, N], times x_scale[blocks, G, M] and w_scale[blocks, G, N], to the total.
void add_blocks(const Tensor& total, const Tensor& sums, const Tensor& x_scale,
                const Tensor& w_scale);

// The kernels of block_linear that take this multiplier on these elements, in sums of `block`
// products: "factored", "panel", both or none.
std::vector<std::string> block_linear_kernels(const Spec& spec, const std::string& x_element,
                                              const std::string& w_element, int64_t block,
                                              int cuda_index);

// Codes x[G, M, K] by w[G, N, K] on Hopper, plus a float32 bias of G * N values. An
// operand has scales [G, rows, blocks], for blocks of its own length, which `block` divides.
Tensor block_linear(const Tensor& x, const Tensor& x_scale, const OptionalTensor& x_zero_point,
                    const std::string& x_element, int64_t x_block, const Tensor& w,
                    const Tensor& w_scale, const OptionalTensor& w_zero_point,
                    const std::string& w_element, int64_t w_block, const OptionalTensor& bias,
                    const Tensor& data, const std::string& spec, const std::string& kernel,
                    ScalarType dtype);

}  // namespace approx::ops
