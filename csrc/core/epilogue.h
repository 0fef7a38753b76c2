// From a raw sum to an element of the output: zero points, scales and bias.
//
// A column of the output is a row of the weights, and the arithmetic is symmetric in the two
// operands' rows, so a kernel may swap them. Sum is uint32_t when the result is known to fit 32
// bits, where wrapping on the way does no harm, and int64_t otherwise. Float multipliers sum in
// float or double.
#pragma once

#include "core/accumulator.h"
#include "core/geometry.h"

namespace approx {

// Sums over the codes of one row. Absent when nothing needs them.
struct RowSums {
  int64_t code_sum;      // meets the other side's zero point
  int64_t table_offset;  // the part of a factored table that depends on this operand alone
};

template <class Sum>
struct SumTraits {
  using Real = float;
  static constexpr bool kIsFloat = false;
  AL_HOST_DEVICE static int64_t widen(Sum sum) { return sum; }
  AL_HOST_DEVICE static float to_real(Sum sum) { return static_cast<float>(sum); }
};

template <>
struct SumTraits<uint32_t> {
  using Real = float;
  static constexpr bool kIsFloat = false;
  AL_HOST_DEVICE static int32_t widen(uint32_t sum) { return static_cast<int32_t>(sum); }
  AL_HOST_DEVICE static float to_real(uint32_t sum) { return static_cast<float>(widen(sum)); }
};

template <>
struct SumTraits<float> {
  using Real = float;
  static constexpr bool kIsFloat = true;
};

template <>
struct SumTraits<double> {
  using Real = double;
  static constexpr bool kIsFloat = true;
};

// All that one row of an operand adds to its outputs. Kernels find it once and use it many times.
template <class Sum>
struct alignas(16) RowParams {
  int64_t index;  // into the output
  Sum table_offset, zero_point, code_sum;
  float scale;
  typename SumTraits<Sum>::Real bias;
};

// One operand as the epilogue sees it: the rows of the output, or its columns.
struct OperandParams {
  int count = 0;
  Divisor per_image;  // rows that share a scale: the output pixels of a convolution
  int64_t group_stride = 0, image_stride = 0, pixel_stride = 0;  // in the output
  Scales scales;
  CodeFormat format;
  bool has_zero_point = false;
  const void* bias = nullptr;
  Dtype bias_dtype = Dtype::Float32;
  int64_t bias_group_stride = 0;
  int64_t depth = 0;              // K on one side and 0 on the other, for K * z_x * z_w
  int64_t constant = 0;           // added to every sum; a kernel's wrapper sets it
  const RowSums* sums = nullptr;  // [group][count]; a kernel's wrapper sets it

  AL_HOST_DEVICE int64_t stride() const {
    return per_image.value() > 1 ? pixel_stride : image_stride;
  }

  AL_HOST_DEVICE int64_t index(int group, int i) const {
    const auto image = per_image.divide(i);
    return group * group_stride + image.quotient * image_stride + image.remainder * pixel_stride;
  }

  template <class Sum>
  AL_HOST_DEVICE RowParams<Sum> params(int group, int i, RowSums totals) const {
    using Real = typename SumTraits<Sum>::Real;
    RowParams<Sum> row{};
    row.index = index(group, i);
    // Adding -0 changes no value, not even a zero's sign.
    row.bias = bias ? load_real<Real>(bias, bias_dtype, group * bias_group_stride + i) : -Real{0};
    if constexpr (!SumTraits<Sum>::kIsFloat) {
      if (scales.data) {
        const QuantParams params = scales.at(group, per_image.divide(i).quotient);
        row.scale = params.scale;
        row.zero_point = static_cast<Sum>(params.zero_point);
      }
      row.table_offset = static_cast<Sum>(totals.table_offset + constant);
      row.code_sum = static_cast<Sum>(totals.code_sum) - static_cast<Sum>(depth) * row.zero_point;
    }
    return row;
  }

  AL_HOST_DEVICE RowSums totals(int group, int i) const {
    return sums ? sums[int64_t{group} * count + i] : RowSums{};
  }

  template <class Sum>
  AL_HOST_DEVICE RowParams<Sum> params(int group, int i) const {
    return params<Sum>(group, i, totals(group, i));
  }
};

// The raw sum, for an integer output.
template <class Sum>
AL_HOST_DEVICE auto raw_output(Sum sum, const RowParams<Sum>& a, const RowParams<Sum>& b) {
  return SumTraits<Sum>::widen(sum + a.table_offset + b.table_offset);
}

// The layer's value, for a floating-point output.
template <class Sum>
AL_HOST_DEVICE auto real_output(Sum sum, const RowParams<Sum>& a, const RowParams<Sum>& b) {
  if constexpr (SumTraits<Sum>::kIsFloat) {
    return sum + (a.bias + b.bias);
  } else {
    const Sum bracket = sum + a.table_offset + b.table_offset - a.zero_point * b.code_sum -
                        b.zero_point * a.code_sum;
    return rounded_product(a.scale * b.scale, SumTraits<Sum>::to_real(bracket)) + (a.bias + b.bias);
  }
}

struct Epilogue {
  void* out = nullptr;
  Dtype dtype = Dtype::Int32;  // an integer type takes raw sums
  OperandParams rows, columns;
  // Kernels pass their sums through narrowed() first if this exists. A kernel with tiles does that
  // in a pass of its own, so that it costs an exact sum one branch a tile.
  Narrowing narrowing{};

  // What to store in place of `sum`, which lacks the two lines' table offsets.
  template <class Sum>
  AL_HOST_DEVICE Sum narrowed(Sum sum, Sum row_offset, Sum column_offset) const {
    if constexpr (SumTraits<Sum>::kIsFloat) {
      return sum;
    } else {
      const Sum offsets = row_offset + column_offset;
      return narrowing.exists() ? narrowing(sum + offsets) - offsets : sum;
    }
  }

  AL_HOST_DEVICE bool has_zero_points() const {
    return rows.has_zero_point || columns.has_zero_point;
  }

  // Calls visitor(store), where store(sum, row, column) writes one output. A loop inside the
  // visitor is thus free of the choice of dtype.
  template <class Sum, class Visitor>
  AL_HOST_DEVICE void with_store(const Visitor& visitor) const {
    using Row = RowParams<Sum>;
    if constexpr (!SumTraits<Sum>::kIsFloat) {
      const auto raw = [&](auto* typed) {
        visitor([typed](Sum sum, const Row& a, const Row& b) {
          typed[a.index + b.index] = static_cast<decltype(+*typed)>(raw_output(sum, a, b));
        });
      };
      if (dtype == Dtype::Int32) return raw(static_cast<int32_t*>(out));
      if (dtype == Dtype::Int64) return raw(static_cast<int64_t*>(out));
    }
    visit_float(dtype, [&](auto type) {
      using Out = decltype(type);
      visitor([typed = static_cast<Out*>(out)](Sum sum, const Row& a, const Row& b) {
        typed[a.index + b.index] = static_cast<Out>(real_output(sum, a, b));
      });
    });
  }

  template <class Sum>
  AL_HOST_DEVICE void store(Sum sum, const RowParams<Sum>& a, const RowParams<Sum>& b) const {
    with_store<Sum>(
        [&](const auto& store) { store(narrowed(sum, a.table_offset, b.table_offset), a, b); });
  }
};

}  // namespace approx
