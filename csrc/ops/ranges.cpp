// The range of each row of a tensor, as it is or as a scale and a zero point.
#include <torch/csrc/stable/ops.h>

#include "ops/backend.h"
#include "ops/operands.h"

namespace approx::ops {
namespace {

int64_t rows_of(const Tensor& values, int64_t dims) {
  if (dims < 0 || dims > values.dim()) {
    reject("an operand has shape ", shape_of(values), ", expected at least ", dims,
           " dimensions; reshape it");
  }
  int64_t rows = 1;
  for (int64_t dim = 0; dim < dims; ++dim) rows *= values.size(dim);
  return rows;
}

// An expanded dimension within a row repeats values, and may be far too long to scan.
Tensor without_repeats(Tensor values, int64_t dims) {
  if (values.is_contiguous()) return values;
  for (int64_t dim = dims; dim < values.dim(); ++dim) {
    if (values.stride(dim) == 0 && values.size(dim) > 1) {
      values = torch::stable::narrow(values, dim, 0, 1);
    }
  }
  return values;
}

// The range of a row is that of the ends of its parts' ranges, which find(out) writes.
template <class Find>
void in_parts(const Backend& backend, const Tensor& values, int64_t rows, int64_t parts,
              const RangeOutput& out, const Find& find) {
  const int64_t sizes[] = {rows, 2 * parts};
  const Tensor ends = allocate(values, ScalarType::Float, sizes);
  find(RangeOutput{.ranges = static_cast<Range*>(ends.mutable_data_ptr())});
  backend.find_ranges({ends.const_data_ptr(), Dtype::Float32, rows, 2 * parts, out});
}

// NOLINTNEXTLINE(misc-no-recursion): each level halves the values.
void fill_ranges(const Backend& backend, const Tensor& values, Dtype dtype, int64_t dims,
                 const RangeOutput& out) {
  const int64_t rows = rows_of(values, dims);
  if (rows == 0) return;
  // The order of a row's values does not matter, so any dense layout will do.
  const int64_t length = values.numel() / rows;
  const auto row = merged_axis(values, 0, dims);
  const bool in_place = is_dense(values) && row && (rows == 1 || row->stride == length);
  const auto cut = in_place ? std::nullopt : cut_for_copying(values, values.dim());
  if (!cut) {
    const Tensor dense = in_place ? values : as_contiguous(values);
    const int parts = backend.range_parts(rows, length);
    const auto find = [&](const RangeOutput& to) {
      backend.find_ranges({dense.const_data_ptr(), dtype, rows, length, to, parts});
    };
    parts == 1 ? find(out) : in_parts(backend, values, rows, parts, out, find);
  } else if (cut->dim < dims) {
    fill_ranges(backend, cut->first, dtype, dims, out);
    fill_ranges(backend, cut->second, dtype, dims, out.from(rows_of(cut->first, dims)));
  } else {  // There is one row.
    in_parts(backend, values, 1, 2, out, [&](const RangeOutput& halves) {
      fill_ranges(backend, cut->first, dtype, dims, halves);
      fill_ranges(backend, cut->second, dtype, dims, halves.from(1));
    });
  }
}

}  // namespace

Tensor ranges(const Tensor& values, int64_t dims) {
  const Dtype dtype = quantisable_dtype(values);
  const int64_t sizes[] = {rows_of(values, dims), 2};
  const Backend backend(values);
  Tensor out = allocate(values, ScalarType::Float, sizes);
  fill_ranges(backend, without_repeats(values, dims), dtype, dims,
              {.ranges = static_cast<Range*>(out.mutable_data_ptr())});
  return out;
}

std::vector<Tensor> scales(const Tensor& values, int64_t dims, const std::string& format,
                           bool is_asymmetric) {
  const Dtype dtype = quantisable_dtype(values);
  const int64_t rows = rows_of(values, dims);
  const Backend backend(values);
  std::vector<Tensor> found{allocate(values, ScalarType::Float, {&rows, 1})};
  RangeOutput out{.scales = static_cast<float*>(found[0].mutable_data_ptr()),
                  .format = format_of(format)};
  if (is_asymmetric) {
    found.push_back(allocate(values, ScalarType::Int, {&rows, 1}));
    out.zero_points = static_cast<int32_t*>(found[1].mutable_data_ptr());
  }
  fill_ranges(backend, without_repeats(values, dims), dtype, dims, out);
  return found;
}

}  // namespace approx::ops
