#include <algorithm>

#include "ops/backend.h"
#include "ops/contraction.h"
#include "ops/ops.h"

namespace approx::ops {
namespace {

int64_t rows_of(const Tensor& values, int64_t dims) {
  int64_t rows = 1;
  for (int64_t dim = 0; dim < dims; ++dim) rows *= values.size(dim);
  return rows;
}

// NOLINTNEXTLINE(misc-no-recursion): each level halves the values.
void fill_ranges(const Backend& backend, const Tensor& values, Dtype dtype, int64_t dims,
                 Range* out) {
  // The order of a row's values does not matter, so any dense layout will do.
  const int64_t rows = rows_of(values, dims), length = values.numel() / rows;
  const auto row = merged_axis(values, 0, dims);
  const bool in_place = is_dense(values) && row && (rows == 1 || row->stride == length);
  const auto cut = in_place ? std::nullopt : cut_for_copying(values, values.dim());
  if (!cut) {
    const Tensor dense = in_place ? values : as_contiguous(values);
    backend.find_ranges({dense.const_data_ptr(), dtype, rows, length, out});
  } else if (cut->dim < dims) {
    fill_ranges(backend, cut->first, dtype, dims, out);
    fill_ranges(backend, cut->second, dtype, dims, out + rows_of(cut->first, dims));
  } else {  // There is one row, whose range is that of the four ends of its halves.
    constexpr int64_t kEnds = 4;
    const Tensor ends = allocate(values, ScalarType::Float, {&kEnds, 1});
    auto* halves = static_cast<Range*>(ends.mutable_data_ptr());
    fill_ranges(backend, cut->first, dtype, dims, halves);
    fill_ranges(backend, cut->second, dtype, dims, halves + 1);
    backend.find_ranges({halves, Dtype::Float32, 1, kEnds, out});
  }
}

}  // namespace

Tensor ranges(const Tensor& values, int64_t dims) {
  const Dtype dtype = quantisable_dtype(values);
  if (dims < 0 || dims > values.dim()) {
    reject("an operand has shape ", shape_of(values), ", expected at least ", dims,
           " dimensions; reshape it");
  }
  const Backend backend(values);
  const int64_t rows = rows_of(values, dims);
  const int64_t sizes[] = {rows, 2};
  Tensor out = allocate(values, ScalarType::Float, sizes);
  if (rows != 0)
    fill_ranges(backend, values, dtype, dims, static_cast<Range*>(out.mutable_data_ptr()));
  return out;
}

Tensor quantize(const Tensor& values, const Tensor& range, int64_t bits, bool is_signed) {
  if ((values.dim() != 2 && values.dim() != 4) || bits < 2 || bits > 16) {
    reject("got shape ", shape_of(values), " and ", bits,
           " bits, expected 2 or 4 dimensions and 2 to 16 bits");
  }
  Source source;
  source.dtype = quantisable_dtype(values);
  source.format = {static_cast<int>(bits), is_signed};
  source.image = axis_of(values, 0);
  source.channel = axis_of(values, 1);
  if (values.dim() == 4) {
    source.y = axis_of(values, 2);
    source.x = axis_of(values, 3);
  }
  const int64_t images = source.image.size, channels = source.channel.size;
  const int64_t length = source.y.size * source.x.size * channels;
  const int64_t strides[] = {length, 1, source.x.size * channels, channels};
  const auto dims = static_cast<size_t>(values.dim());
  const Backend backend(values);
  const int code_bytes = bits > 8 ? 2 : 1;
  const ScalarType bytes = is_signed ? ScalarType::Char : ScalarType::Byte;
  Tensor out =
      allocate(values, bits > 8 ? ScalarType::Short : bytes, sizes_of(values), {strides, dims});
  if (out.numel() == 0) return out;
  if (length > kLargestCount) {
    reject("a weight's row has ", length, " values, and the limit is ", kLargestCount);
  }

  const Ranges all = ranges_of(range, "the range", 1, images, values);
  for (int64_t first = 0, step = kLargestCount / length; first < images; first += step) {
    source.data = static_cast<const char*>(values.const_data_ptr()) +
                  first * source.image.stride * size_of(source.dtype);
    source.image.size = std::min(step, images - first);
    source.ranges = {all.at(0, first), 0, all.image_stride};
    backend.encode({source, static_cast<int>(source.y.size), static_cast<int>(source.x.size),
                    static_cast<int>(channels), static_cast<int>(channels), code_bytes,
                    static_cast<char*>(out.mutable_data_ptr()) + first * length * code_bytes,
                    nullptr});
  }
  return out;
}

}  // namespace approx::ops
