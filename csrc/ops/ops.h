// The tensor operators. Each checks its arguments, allocates, and fills a plain struct.
#pragma once

#include <vector>

#include "ops/tensors.h"

namespace approx::ops {

using Integers = std::vector<int64_t>;

// In both products, `data` and `spec` are the multiplier. An integer `dtype` asks for the raw sums
// of two tensors of codes. Otherwise an integer multiplier needs a range for each operand, which
// holds real values, or codes that were made with that range.

// x[..., K] by w[N, K], or x[G, M, K] by w[G, N, K].
Tensor linear(const Tensor& x, const OptionalTensor& x_range, const Tensor& w,
              const OptionalTensor& w_range, const OptionalTensor& bias, const Tensor& data,
              const std::string& spec, int64_t kernel, ScalarType dtype);

// x[B, C, H, W] by w[N, C / groups, kH, kW]. `window` is the stride and the dilation, each as
// (y, x), then the zero padding as (top, bottom, left, right).
Tensor conv2d(const Tensor& x, const OptionalTensor& x_range, const Tensor& w,
              const OptionalTensor& w_range, const OptionalTensor& bias, const Tensor& data,
              const std::string& spec, int64_t kernel, ScalarType dtype, const Integers& window,
              int64_t groups, bool channels_last);

// A (low, high) pair for each index of the first `dims` dimensions: [1, 2] for none.
Tensor ranges(const Tensor& values, int64_t dims);

// The codes of weights [N, K] or [N, C, kH, kW], with channels last, as the products read them.
// Above 8 bits they are bit patterns in int16, whatever their sign.
Tensor quantize(const Tensor& values, const Tensor& range, int64_t bits, bool is_signed);

// The next two take one range, or one for each index of some leading dimensions. They make a single
// pass when both tensors have the same dense layout.

// Writes scale * (map[code] - zero point) to `out`. Without a map, a code stands for itself.
void dequantize(const Tensor& out, const Tensor& values, const Tensor& range, int64_t bits,
                bool is_signed, const OptionalTensor& map);

// Zeroes `grad` where `values` clip.
void mask_clipped(const Tensor& grad, const Tensor& values, const Tensor& range, int64_t bits,
                  bool is_signed);

// The gradient of the codes p[G, A, K] from grad[G, B, A], the other operand's codes q[G, B, K] and
// a gradient table [q, p]. LookupProblem gives the formula. K is a multiple of 16.
Tensor lookup_gradient(const Tensor& grad, const Tensor& p, const Tensor& q, const Tensor& q_range,
                       const Tensor& table);

}  // namespace approx::ops
