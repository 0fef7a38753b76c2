#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "ops/backend.h"
#include "ops/operands.h"

namespace approx::ops {
namespace {

constexpr int kMostTableBits = 8;

enum class Output : uint8_t { Written, Updated };

// The leading dimensions whose indices choose a scale.
int64_t scaled_dims(const OperandArguments& operand) {
  const Tensor& values = operand.values;
  const int64_t scale_count = operand.scale ? operand.scale->numel() : 0;
  int64_t dims = 0;
  for (int64_t rows = 1; dims < values.dim() && rows < scale_count; ++dims) {
    rows *= values.size(dims);
  }
  return dims;
}

// Describes a pass over `values` into `out`, and hands it to run(backend, problem). Either tensor
// is copied if the two do not share a dense layout in which the scales can be found.
template <class Run>
void pass_over(Tensor out, Output use, const OperandArguments& operand, const Run& run) {
  const Tensor& values = operand.values;
  check_same_device(out, "the output", values);
  if (!std::ranges::equal(out.sizes(), values.sizes())) {
    reject("got shapes ", shape_of(out), " and ", shape_of(values), ", expected equal shapes");
  }
  const Dtype dtype = quantisable_dtype(values), out_dtype = quantisable_dtype(out);
  const Backend backend(values);
  if (out.numel() == 0) return;

  const int64_t dims = scaled_dims(operand), outer = std::max<int64_t>(dims - 1, 0);
  const bool in_place = is_dense(out) && merged_axis(out, 0, outer);
  Tensor target = in_place ? out : allocate(out, out.scalar_type(), sizes_of(out));
  if (!in_place && use == Output::Updated) torch::stable::copy_(target, out);
  const Axis group = merged_axis(target, 0, outer).value_or(Axis{});
  const Axis image = dims > 0 ? axis_of(target, outer) : Axis{};

  bool is_alike = true;
  for (int64_t dim = 0; dim < out.dim(); ++dim) {
    is_alike &= out.size(dim) == 1 || values.stride(dim) == target.stride(dim);
  }
  Tensor source = values;
  if (!is_alike) {
    source = allocate(values, values.scalar_type(), sizes_of(target),
                      {target.strides().data(), target.strides().size()});
    torch::stable::copy_(source, values);
  }
  run(backend, ElementProblem{source.const_data_ptr(), target.mutable_data_ptr(), dtype, out_dtype,
                              out.numel(), group, image, operand.scales(group.size, image.size),
                              format_of(operand.format)});
  if (!in_place) torch::stable::copy_(out, target);
}

void check_floats(const Tensor& tensor, const char* name, int64_t dims, const Tensor& input) {
  check_same_device(tensor, name, input);
  if (tensor.scalar_type() != ScalarType::Float || tensor.dim() != dims) {
    reject(name, " is ", name_of(tensor.scalar_type()), " of shape ", shape_of(tensor),
           ", expected torch.float32 with ", dims, " dimensions");
  }
}

int bits_of_side(const Tensor& table, int64_t dim, int most_bits = kMostTableBits) {
  const auto size = static_cast<uint64_t>(table.size(dim));
  if (!std::has_single_bit(size) || size < 4 || size > 1U << most_bits) {
    reject("the gradient table has shape ", shape_of(table), ", expected powers of two from 4 to ",
           1 << most_bits);
  }
  return std::countr_zero(size);
}

// The shape that `values` stack to.
std::vector<int64_t> stacked_sizes(const Tensor& values, const Tensor& maps) {
  constexpr int64_t kMostTerms = 256;
  check_floats(maps, "the maps", 2, values);
  if (maps.size(1) < 1 || maps.size(1) > kMostTerms) {
    reject("the maps have shape ", shape_of(maps), ", expected 1 to ", kMostTerms, " terms");
  }
  std::vector<int64_t> sizes(values.sizes().begin(), values.sizes().end());
  sizes.push_back(maps.size(1));
  return sizes;
}

// Describes a pass over the operand into `out`, and hands it to run(backend, problem).
template <class Run>
void pass_over_terms(const Tensor& out, const Tensor& stacked, const OperandArguments& operand,
                     const Tensor& maps, const Run& run) {
  const Dtype dtype = quantisable_dtype(operand.values), term_dtype = quantisable_dtype(stacked);
  const CodeFormat format = format_of(operand.format);
  const int bits = bits_of_side(maps, 0);
  if (bits < format.bits) {
    reject("the maps have shape ", shape_of(maps), ", expected a row for each code of ",
           operand.format);
  }
  const Backend backend(operand.values);
  if (out.numel() == 0) return;
  const Tensor values = as_contiguous(operand.values), entries = as_contiguous(maps);
  const int64_t dims = scaled_dims(operand), outer = std::max<int64_t>(dims - 1, 0);
  const Axis group = merged_axis(values, 0, outer).value_or(Axis{});
  const Axis image = dims > 0 ? axis_of(values, outer) : Axis{};
  run(backend,
      TermsProblem{{values.const_data_ptr(), out.mutable_data_ptr(), dtype, term_dtype,
                    values.numel(), group, image, operand.scales(group.size, image.size), format},
                   static_cast<const float*>(entries.const_data_ptr()),
                   1 << bits,
                   static_cast<int>(maps.size(1))});
}

// Contiguous codes that can be read a run at a time.
Tensor as_runs(const Tensor& codes, const Tensor& grad, int64_t rows, int64_t length) {
  check_same_device(codes, "a tensor of codes", grad);
  const int64_t sizes[] = {grad.size(0), rows, length};
  if (dtype_of(codes.scalar_type()) != Dtype::Int8 || !std::ranges::equal(codes.sizes(), sizes) ||
      length % LookupProblem::kWidth != 0) {
    reject("got ", name_of(codes.scalar_type()), " codes of shape ", shape_of(codes),
           ", expected bytes of shape [", sizes[0], ", ", rows,
           ", K], with one K for both operands", " that is a multiple of ", LookupProblem::kWidth);
  }
  const auto address = reinterpret_cast<uintptr_t>(codes.const_data_ptr());
  if (codes.is_contiguous() && address % alignof(LookupProblem::Run) == 0) return codes;
  Tensor copy = allocate(codes, codes.scalar_type(), sizes);
  return torch::stable::copy_(copy, codes);
}

// Enough items to fill a large GPU. It depends on the shape alone, and so does the order of a sum.
int64_t slices_for(int64_t items, int64_t rows) {
  constexpr int64_t kEnoughItems = 1 << 18, kLeastRows = 64;
  return std::max<int64_t>(std::min(kEnoughItems / items, rows / kLeastRows), 1);
}

}  // namespace

void dequantize(const Tensor& out, const Tensor& values, const Tensor& scale,
                const OptionalTensor& zero_point, const std::string& format,
                const OptionalTensor& map) {
  pass_over(out, Output::Written, {"an operand", values, scale, zero_point, format},
            [&](const Backend& backend, const ElementProblem& elements) {
              if (!map) return backend.dequantise({elements, nullptr, 0});
              check_floats(*map, "the map", 1, values);
              const int bits = bits_of_side(*map, 0, 16);
              if (bits < elements.format.bits) {
                reject("the map has ", map->numel(), " entries, expected one for each code of ",
                       format);
              }
              const Tensor entries = as_contiguous(*map);
              backend.dequantise(
                  {elements, static_cast<const float*>(entries.const_data_ptr()), 1 << bits});
            });
}

void mask_clipped(const Tensor& grad, const Tensor& values, const Tensor& scale,
                  const OptionalTensor& zero_point, const std::string& format) {
  if (grad.scalar_type() != values.scalar_type()) {
    reject("the gradient is ", name_of(grad.scalar_type()), ", expected its operand's ",
           name_of(values.scalar_type()), "; convert it with .to()");
  }
  pass_over(
      grad, Output::Updated, {"an operand", values, scale, zero_point, format},
      [](const Backend& backend, const ElementProblem& elements) { backend.mask({elements}); });
}

Tensor stack_terms(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                   const std::string& format, const Tensor& maps, ScalarType dtype) {
  Tensor out = allocate(values, dtype, stacked_sizes(values, maps));
  pass_over_terms(
      out, out, {"an operand", values, scale, zero_point, format}, maps,
      [](const Backend& backend, const TermsProblem& terms) { backend.stack_terms({terms}); });
  return out;
}

Tensor unstack_terms(const Tensor& stacked, const Tensor& values, const Tensor& scale,
                     const OptionalTensor& zero_point, const std::string& format,
                     const Tensor& maps) {
  check_same_device(stacked, "the stacked terms", values);
  if (!std::ranges::equal(stacked.sizes(), stacked_sizes(values, maps))) {
    reject("the stacked terms have shape ", shape_of(stacked), ", expected ", shape_of(values),
           " and then ", maps.size(1));
  }
  Tensor out = allocate(values, values.scalar_type(), sizes_of(values));
  pass_over_terms(out, stacked, {"an operand", values, scale, zero_point, format}, maps,
                  [&](const Backend& backend, const TermsProblem& terms) {
                    const Tensor dense = as_contiguous(stacked);
                    backend.unstack_terms({terms, dense.const_data_ptr()});
                  });
  return out;
}

Tensor lookup_gradient(const Tensor& grad, const Tensor& p, const Tensor& q, const Tensor& q_scale,
                       const OptionalTensor& q_zero_point, const Tensor& table) {
  check_floats(grad, "the gradient", 3, grad);
  check_floats(table, "the gradient table", 2, grad);
  const int q_bits = bits_of_side(table, 0), p_bits = bits_of_side(table, 1);
  const int64_t groups = grad.size(0), q_rows = grad.size(1), p_rows = grad.size(2);
  const int64_t length = p.dim() == 3 ? p.size(2) : 0, runs = length / LookupProblem::kWidth;
  const Backend backend(grad);
  const Tensor own = as_runs(p, grad, p_rows, length), other = as_runs(q, grad, q_rows, length);
  const int64_t sizes[] = {groups, p_rows, length};
  if (p.numel() == 0 || q_rows == 0) {
    Tensor out = allocate(grad, ScalarType::Float, sizes);
    return torch::stable::zero_(out);
  }

  const int64_t slices = slices_for(groups * p_rows * runs, q_rows);
  const int64_t sliced[] = {slices, groups, p_rows, length};
  const Tensor out = slices == 1 ? allocate(grad, ScalarType::Float, sizes)
                                 : allocate(grad, ScalarType::Float, sliced);
  const Tensor factors = as_contiguous(grad);
  const Tensor entries = as_contiguous(table);
  backend.look_up({.groups = groups,
                   .p_rows = p_rows,
                   .q_rows = q_rows,
                   .runs = runs,
                   .slices = slices,
                   .grad = static_cast<const float*>(factors.const_data_ptr()),
                   .p = static_cast<const LookupProblem::Run*>(own.const_data_ptr()),
                   .q = static_cast<const LookupProblem::Run*>(other.const_data_ptr()),
                   .table = static_cast<const float*>(entries.const_data_ptr()),
                   .p_bits = p_bits,
                   .q_bits = q_bits,
                   .q_scales = OperandArguments{"an operand", q, q_scale, q_zero_point, ""}.scales(
                       groups, q_rows),
                   .out = static_cast<LookupProblem::Sums*>(out.mutable_data_ptr())});
  const int64_t first_dim[] = {0};
  return slices == 1 ? out
                     : torch::stable::sum(out, torch::headeronly::IntHeaderOnlyArrayRef(first_dim));
}

}  // namespace approx::ops
