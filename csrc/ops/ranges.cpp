// The range of each row of a tensor, and the scales, zero points and codes that follow from it.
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

// Appends the scales, and the zero points if there are any, and says where they lie.
RangeOutput add_scales(std::vector<Tensor>& found, const Tensor& values, int64_t rows,
                       const std::string& format, bool is_asymmetric) {
  const auto add = [&](ScalarType type) {
    return found.emplace_back(allocate(values, type, {&rows, 1})).mutable_data_ptr();
  };
  return {.scales = static_cast<float*>(add(ScalarType::Float)),
          .zero_points = static_cast<int32_t*>(is_asymmetric ? add(ScalarType::Int) : nullptr),
          .format = format_of(format)};
}

void follow(const Tensor& stored, int64_t row, const Tensor& values, double momentum,
            RangeOutput out) {
  const Dtype dtype = quantisable_dtype(values);
  check_same_device(stored, "the stored ranges", values);
  if (float_dtype(stored, "the stored ranges") != Dtype::Float32 || !stored.is_contiguous() ||
      row < 0 || row >= stored.numel() / 2) {
    reject("the stored ranges are ", name_of(stored.scalar_type()), " of shape ", shape_of(stored),
           ", expected contiguous torch.float32 with a pair number ", row);
  }
  out.average = static_cast<Range*>(stored.mutable_data_ptr()) + row;
  out.momentum = static_cast<float>(momentum);
  fill_ranges(Backend(values), without_repeats(values, 0), dtype, 0, out);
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
  const Backend backend(values);
  std::vector<Tensor> found;
  const RangeOutput out = add_scales(found, values, rows_of(values, dims), format, is_asymmetric);
  fill_ranges(backend, without_repeats(values, dims), dtype, dims, out);
  return found;
}

void follow_range(const Tensor& stored, int64_t row, const Tensor& values, double momentum) {
  follow(stored, row, values, momentum, {});
}

std::vector<Tensor> followed_scales(const Tensor& stored, const Tensor& values, double momentum,
                                    const std::string& format, bool is_asymmetric) {
  std::vector<Tensor> found;
  follow(stored, 0, values, momentum, add_scales(found, values, 1, format, is_asymmetric));
  return found;
}

Tensor linear_per_token(const Tensor& x, bool is_asymmetric, const std::string& x_format,
                        const Tensor& w, const OptionalTensor& w_scale,
                        const OptionalTensor& w_zero_point, const std::string& w_format,
                        const OptionalTensor& bias, const Tensor& data, const std::string& spec,
                        int64_t kernel, const std::string& accumulator, const OptionalTensor& adder,
                        ScalarType dtype) {
  const Dtype x_dtype = quantisable_dtype(x);
  const Backend backend(x);
  const int64_t dims = x.dim() - 1, rows = rows_of(x, dims), count = x.numel();
  std::vector<Tensor> found;
  const RangeOutput out = add_scales(found, x, rows, x_format, is_asymmetric);
  Tensor operand = x;
  // One kernel in place of three, which is what a decoding model waits for.
  if (x.is_cuda() && x.is_contiguous() && 0 < count && count <= backend.device().scratch_bytes &&
      !Spec::from_text(spec).is_function()) {
    operand = allocate(x, out.format.is_signed ? ScalarType::Char : ScalarType::Byte, sizes_of(x));
    backend.find_ranges({x.const_data_ptr(), x_dtype, rows, count / rows, out, 1,
                         static_cast<uint8_t*>(operand.mutable_data_ptr())});
  } else {
    fill_ranges(backend, without_repeats(x, dims), x_dtype, dims, out);
  }
  return linear(operand, found[0], is_asymmetric ? OptionalTensor(found[1]) : std::nullopt,
                x_format, w, w_scale, w_zero_point, w_format, bias, data, spec, kernel, accumulator,
                adder, dtype);
}

}  // namespace approx::ops
