#include "cuda/attention.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "ops/backend.h"
#include "ops/operands.h"

namespace approx::ops {
namespace {

using cuda::AttentionProblem;

cuda::HeadStrides strides_of(const Tensor& tensor) {
  const auto stride = [&](int dim) { return tensor.size(dim) > 1 ? tensor.stride(dim) : 0; };
  return {stride(0), stride(1), stride(2)};
}

void check_shapes(const Tensor& q, const Tensor& k, const Tensor& v) {
  const auto suits = [&](const Tensor& t) {
    return t.dim() == 4 && t.numel() > 0 && t.size(0) == q.size(0) && t.size(3) % 8 == 0 &&
           t.size(3) <= AttentionProblem::kMostFeatures && t.numel() / t.size(3) <= kLargestCount;
  };
  if (!suits(q) || !suits(k) || !suits(v) || q.size(3) != k.size(3) || k.size(1) != v.size(1) ||
      k.size(2) != v.size(2) || q.size(1) % k.size(1) != 0 ||
      k.size(2) > AttentionProblem::kMostKeys) {
    reject("query, key and value have shapes ", shape_of(q), ", ", shape_of(k), " and ",
           shape_of(v), ", which fused attention does not take");
  }
}

// The tensor, or a copy whose tokens are aligned vectors.
Tensor aligned(const Tensor& tensor, const Tensor& input) {
  check_same_device(tensor, "an operand", input);
  check_readable(tensor, "an operand");
  const auto [batch, head, token] = strides_of(tensor);
  if (tensor.stride(3) == 1 && (batch | head | token) % 8 == 0 &&
      reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0) {
    return tensor;
  }
  Tensor copy = allocate(tensor, tensor.scalar_type(), sizes_of(tensor));
  return torch::stable::copy_(copy, tensor);
}

cuda::Tokens tokens_of(const OperandArguments& operand, bool is_asymmetric, double gain = 1) {
  const Tensor& values = operand.values;
  return {.data = values.const_data_ptr(),
          .dtype = quantisable_dtype(values),
          .strides = strides_of(values),
          .heads = static_cast<int>(values.size(1)),
          .count = static_cast<int>(values.size(2)),
          .features = static_cast<int>(values.size(3)),
          .format = format_of(operand.format),
          .is_asymmetric = is_asymmetric,
          .scales = operand.scales(1, 1),
          .gain = static_cast<float>(gain)};
}

cuda::AttentionMask mask_of(const OptionalTensor& mask, const Tensor& q, const Tensor& k) {
  if (!mask) return {};
  check_same_device(*mask, "the mask", q);
  check_readable(*mask, "the mask");
  const int64_t sizes[] = {q.size(0), q.size(1), q.size(2), k.size(2)};
  const bool is_float = mask->scalar_type() == ScalarType::Float;
  if ((!is_float && mask->scalar_type() != ScalarType::Bool) ||
      !std::ranges::equal(mask->sizes(), sizes)) {
    reject("the mask is ", name_of(mask->scalar_type()), " of shape ", shape_of(*mask),
           ", expected booleans or float32 in the shape of the scores");
  }
  return {mask->const_data_ptr(), is_float, strides_of(*mask), mask->stride(3)};
}

Multiplier factored(const Tensor& data, const std::string& spec, const Tensor& input) {
  const Multiplier multiplier = multiplier_of(data, spec, input);
  const FactorSpec& factors = multiplier.spec.table.factors;
  if (multiplier.spec.family != Family::Table || !factors.exists() ||
      factors.terms > AttentionProblem::kMostTerms) {
    reject("fused attention takes tables of at most ", AttentionProblem::kMostTerms, " terms");
  }
  return multiplier;
}

}  // namespace

Tensor attention(const Tensor& q, const OptionalTensor& q_scale, const OptionalTensor& q_zero_point,
                 const std::string& q_format, const Tensor& k, const OptionalTensor& k_scale,
                 const OptionalTensor& k_zero_point, const std::string& k_format, const Tensor& v,
                 const OptionalTensor& v_scale, const OptionalTensor& v_zero_point,
                 const std::string& v_format, const std::vector<int64_t>& asymmetric,
                 const OptionalTensor& p_scale, const std::string& p_format,
                 const OptionalTensor& mask, bool is_causal, double q_gain, const Tensor& qk_data,
                 const std::string& qk_spec, const Tensor& pv_data, const std::string& pv_spec,
                 ScalarType dtype) {
  check_shapes(q, k, v);
  const Backend backend(q);
  const Tensor queries = aligned(q, q), keys = aligned(k, q), values = aligned(v, q);
  const int64_t heads = q.size(1), features = v.size(3);
  const int64_t sizes[] = {q.size(0), heads, q.size(2), features};
  const int64_t strides[] = {q.size(2) * heads * features, features, heads * features, 1};
  if (!dtype_of(dtype) || asymmetric.size() != 3) reject("expected a float dtype, and three flags");
  Tensor out = allocate(q, dtype, sizes, strides);
  const OptionalTensor none;
  const AttentionProblem problem{
      .batch = static_cast<int>(q.size(0)),
      .q = tokens_of({"the query", queries, q_scale, q_zero_point, q_format}, asymmetric[0] != 0,
                     q_gain),
      .k = tokens_of({"the key", keys, k_scale, k_zero_point, k_format}, asymmetric[1] != 0),
      .v = tokens_of({"the value", values, v_scale, v_zero_point, v_format}, asymmetric[2] != 0),
      .mask = mask_of(mask, q, k),
      .is_causal = is_causal,
      .p_format = format_of(p_format),
      .p_scale =
          OperandArguments{"the probabilities", q, p_scale, none, p_format}.scales(1, 1).data,
      .qk = factored(qk_data, qk_spec, q),
      .pv = factored(pv_data, pv_spec, q),
      .out = out.mutable_data_ptr(),
      .out_dtype = quantisable_dtype(out),
      .out_strides = strides_of(out)};

  // As many groups at a time as half of the scratch memory holds, in even shares.
  const int64_t groups = q.size(0) * k.size(1);
  const int64_t group_bytes = cuda::AttentionLayout(problem).group_bytes(problem);
  const int64_t most = std::max<int64_t>(backend.device().scratch_bytes / 2 / group_bytes, 1);
  const int64_t step = ceil_div(groups, ceil_div(groups, most)), bytes = step * group_bytes;
  const Tensor scratch = allocate(q, ScalarType::Byte, {&bytes, 1});
  for (int64_t first = 0; first < groups; first += step) {
    backend.attend(problem, static_cast<int>(first),
                   static_cast<int>(std::min(step, groups - first)), scratch.mutable_data_ptr());
  }
  return out;
}

}  // namespace approx::ops
