#include <torch/csrc/stable/ops.h>

#include "ops/operands.h"
#include "ops/run.h"

namespace approx::ops {
namespace {

void check_shapes(const Tensor& x, const Tensor& w) {
  const bool is_batched = w.dim() == 3 && x.dim() == 3 && x.size(0) == w.size(0);
  if (x.dim() < 1 || (w.dim() != 2 && !is_batched)) {
    reject("the input has shape ", shape_of(x), " and the weight ", shape_of(w),
           ", expected [..., K] and [N, K]; reshape them");
  }
  if (x.size(-1) != w.size(-1)) {
    reject("the input of shape ", shape_of(x), " has ", x.size(-1),
           " features, but the weight of shape ", shape_of(w), " takes ", w.size(-1),
           "; their last dimensions must match, so transpose a weight stored as [K, N]");
  }
}

void check_overflow(const Contraction& product, int64_t depth) {
  const Spec& spec = product.multiplier.spec;
  if (product.out.dtype == Dtype::Int32 &&
      largest_sum(product.accumulator, spec, depth) > INT32_MAX) {
    reject("a sum of K = ", depth, " products as large as ", spec.largest,
           " can overflow torch.int32; pass out_dtype=torch.int64");
  }
}

// Runs `product` on the rows of `x`, which span its dimensions from `first` to the last but one.
// NOLINTNEXTLINE(misc-no-recursion): each level halves the rows.
void run_rows(Contraction product, const Tensor& x, int64_t first, Kernel kernel) {
  const int64_t last = x.dim() - 1;
  const bool in_place = merged_axis(x, first, last).has_value();
  if (const auto cut = in_place ? std::nullopt : cut_for_copying(x, last)) {
    run_rows(product, cut->first, first, kernel);
    product.skip_images(cut->first.numel() / x.size(last));
    run_rows(product, cut->second, first, kernel);
    return;
  }
  const Tensor rows = in_place ? x : as_contiguous(x);
  product.x.data = rows.const_data_ptr();
  product.x.image = merged_axis(rows, first, last).value_or(Axis{});
  product.x.channel = axis_of(rows, last);
  run(product, kernel, x);
}

}  // namespace

Tensor linear(const Tensor& x, const OptionalTensor& x_scale, const OptionalTensor& x_zero_point,
              const std::string& x_format, const Tensor& w, const OptionalTensor& w_scale,
              const OptionalTensor& w_zero_point, const std::string& w_format,
              const OptionalTensor& bias, const Tensor& data, const std::string& spec,
              int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
              ScalarType dtype) {
  const OperandArguments input{"the input", x, x_scale, x_zero_point, x_format};
  const OperandArguments weight{"the weight", w, w_scale, w_zero_point, w_format};
  Contraction product = start_contraction(input, weight, data, spec, dtype);
  set_accumulator(product, accumulator, adder, kernel, x);
  check_shapes(x, w);
  const int64_t first = w.dim() - 2, columns = w.size(-2);
  check_overflow(product, x.size(-1));
  OptionalTensor bias_values = bias;
  product.bias = bias_of(bias_values, columns, x);

  Integers sizes(x.sizes().begin(), x.sizes().end());
  sizes.back() = columns;
  Tensor out = allocate(x, dtype, sizes);
  if (out.numel() == 0) return out;
  if (x.size(-1) == 0) return bias ? torch::stable::copy_(out, *bias) : torch::stable::zero_(out);

  if (first == 1) {
    product.x.group = axis_of(x, 0);
    product.w.group = axis_of(w, 0);
  }
  product.w.image = axis_of(w, first);
  product.w.channel = axis_of(w, first + 1);

  const int64_t groups = product.x.group.size, images = out.numel() / groups / columns;
  product.x.scales = input.scales(groups, images);
  product.w.scales = weight.scales(groups, columns);
  product.out = {out.mutable_data_ptr(), product.out.dtype, images * columns, columns, 1, 0};
  run_rows(product, x, first, kernel_of(kernel));
  return out;
}

}  // namespace approx::ops
