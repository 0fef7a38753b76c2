// The tensor operators. Each checks its arguments, allocates, and fills a plain struct.
#pragma once

#include <vector>

#include "ops/tensors.h"

namespace approx::ops {

using Integers = std::vector<int64_t>;

// An operator's schema has no structs, so an operand takes four arguments in a row:
//
//   values      real values, or codes that were made with the other three
//   scale       float32: one, or one for each row. None for a float multiplier, and for raw sums.
//   zero_point  int32, like the scale. None stands for zeros.
//   format      of the codes, such as "int8" or "uint4". Empty stands for the multiplier's own.
//
// `data` and `spec` are the multiplier. An integer `dtype` asks for the raw sums of codes.
// `accumulator` is the text of accumulator/summation.h, and `adder` the errors of a Table.

// x[..., K] by w[N, K], or x[G, M, K] by w[G, N, K].
Tensor linear(const Tensor& x, const OptionalTensor& x_scale, const OptionalTensor& x_zero_point,
              const std::string& x_format, const Tensor& w, const OptionalTensor& w_scale,
              const OptionalTensor& w_zero_point, const std::string& w_format,
              const OptionalTensor& bias, const Tensor& data, const std::string& spec,
              int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
              ScalarType dtype);

// The same for real values of x, to each of whose rows it first fits a scale.
Tensor linear_per_token(const Tensor& x, bool is_asymmetric, const std::string& x_format,
                        const Tensor& w, const OptionalTensor& w_scale,
                        const OptionalTensor& w_zero_point, const std::string& w_format,
                        const OptionalTensor& bias, const Tensor& data, const std::string& spec,
                        int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
                        ScalarType dtype);

// x[B, C, H, W] by w[N, C / groups, kH, kW]. The four lists are each (height, width).
Tensor conv2d(const Tensor& x, const OptionalTensor& x_scale, const OptionalTensor& x_zero_point,
              const std::string& x_format, const Tensor& w, const OptionalTensor& w_scale,
              const OptionalTensor& w_zero_point, const std::string& w_format,
              const OptionalTensor& bias, const Tensor& data, const std::string& spec,
              int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
              ScalarType dtype, const Integers& stride, const Integers& dilation,
              const Integers& padding_before, const Integers& padding_after, int64_t groups,
              bool channels_last);

// conv2d with a Tail (core/tail.h), for an integer multiplier. `x` may hold codes, and the output's
// channels must be last. Gives the values if it `keeps_values`, and then the codes if there is an
// `out_scale`. `activation` is "clamp", "hardswish" or "gate", and `non_finite` one float32.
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
    const std::string& out_format, const Tensor& non_finite);

// The `w_terms` that spare `fused` the expansion of these weights, for an input like `x`. They are
// empty where the best plan has no use for them.
Tensor expand_weight(const Tensor& x, const OptionalTensor& x_scale,
                     const OptionalTensor& x_zero_point, const std::string& x_format,
                     const Tensor& w, const OptionalTensor& w_scale,
                     const OptionalTensor& w_zero_point, const std::string& w_format,
                     const OptionalTensor& bias, const Tensor& data, const std::string& spec,
                     int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
                     ScalarType dtype, const Integers& stride, const Integers& dilation,
                     const Integers& padding_before, const Integers& padding_after, int64_t groups,
                     bool channels_last);

// Attention of q[B, H, L, E] to k[B, G, S, E] and v[B, G, S, V], on a GPU's tensor cores; see
// cuda/attention.h. An operand without a scale gets one for each token, with a zero point if its
// entry of `asymmetric` is not 0. The query is first multiplied by `q_gain`. The mask is [B, H, L,
// S], and the output's memory [B, L, H, V].
Tensor attention(const Tensor& q, const OptionalTensor& q_scale, const OptionalTensor& q_zero_point,
                 const std::string& q_format, const Tensor& k, const OptionalTensor& k_scale,
                 const OptionalTensor& k_zero_point, const std::string& k_format, const Tensor& v,
                 const OptionalTensor& v_scale, const OptionalTensor& v_zero_point,
                 const std::string& v_format, const std::vector<int64_t>& asymmetric,
                 const OptionalTensor& p_scale, const std::string& p_format,
                 const OptionalTensor& mask, bool is_causal, double q_gain, const Tensor& qk_data,
                 const std::string& qk_spec, const Tensor& pv_data, const std::string& pv_spec,
                 ScalarType dtype);

// A (low, high) pair for each index of the first `dims` dimensions: [1, 2] for none.
Tensor ranges(const Tensor& values, int64_t dims);

// The scales that fit those ranges, followed by the zero points if the format is asymmetric.
std::vector<Tensor> scales(const Tensor& values, int64_t dims, const std::string& format,
                           bool is_asymmetric);

// Moves the pair stored[row] towards the range of the values.
void follow_range(const Tensor& stored, int64_t row, const Tensor& values, double momentum);

// The same for the first pair, of which it then gives the `scales`. It is no operator of its own.
std::vector<Tensor> followed_scales(const Tensor& stored, const Tensor& values, double momentum,
                                    const std::string& format, bool is_asymmetric);

// The codes of weights [N, K] or [N, C, kH, kW], with channels last, as the kernels read them.
// Above 8 bits they are bit patterns in int16, whatever their sign.
Tensor quantize(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                const std::string& format);

// The next two take one scale, or one for each index of some leading dimensions. They make a single
// pass when both tensors have the same dense layout.

// Writes scale * (map[code] - zero point) to `out`. Without a map, a code stands for itself.
void dequantize(const Tensor& out, const Tensor& values, const Tensor& scale,
                const OptionalTensor& zero_point, const std::string& format,
                const OptionalTensor& map);

// Zeroes `grad` where `values` clip.
void mask_clipped(const Tensor& grad, const Tensor& values, const Tensor& scale,
                  const OptionalTensor& zero_point, const std::string& format);

// The next two take scales in the same way, and maps as [code][term]. What is stacked has the
// values' shape and then one more dimension, for the terms.

// scale * maps[code][term], less scale * zero point for the first term.
Tensor stack_terms(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                   const std::string& format, const Tensor& maps, ScalarType dtype);

// The sum over the terms of maps[code][term] * stacked[..., term], in the values' dtype.
Tensor unstack_terms(const Tensor& stacked, const Tensor& values, const Tensor& scale,
                     const OptionalTensor& zero_point, const std::string& format,
                     const Tensor& maps);

// The gradient of the codes p[G, A, K] from grad[G, B, A], the other operand's codes q[G, B, K] and
// a gradient table [q, p]. LookupProblem gives the formula. K is a multiple of 16.
Tensor lookup_gradient(const Tensor& grad, const Tensor& p, const Tensor& q, const Tensor& q_scale,
                       const OptionalTensor& q_zero_point, const Tensor& table);

}  // namespace approx::ops
