// The epilogue's RowParams with one array to a field, so that a loop over them vectorises.
#pragma once

#include "core/epilogue.h"
#include "cpu/settings.h"

namespace approx::cpu {

template <class Sum>
struct RowParamArrays {
  // Arrays that lie a multiple of 4 KiB apart would compete for the same cache sets.
  static constexpr int kLength = kMaxLines + 16;

  int64_t index[kLength];
  Sum table_offset[kLength], zero_point[kLength], code_sum[kLength];
  float scale[kLength];
  typename SumTraits<Sum>::Real bias[kLength];

  RowParams<Sum> operator[](int64_t i) const {
    return {index[i], table_offset[i], zero_point[i], code_sum[i], scale[i], bias[i]};
  }

  // Rows first to first + count of a side, without their RowSums. Neighbours mostly share a
  // scale, and then differ only in their index.
  void fill(const OperandParams& side, int group, int first, int count) {
    const bool one_scale = side.scales.data == nullptr || side.scales.image_stride == 0;
    const int pixels = side.per_image.value();
    const int64_t stride = side.stride();
    for (int i = 0; i < count;) {
      const RowParams<Sum> line = side.params<Sum>(group, first + i, RowSums{});
      int alike = pixels - side.per_image.divide(first + i).remainder;
      if (pixels == 1 && one_scale) alike = count;
      alike = side.bias ? 1 : lesser(alike, count - i);
      for (int j = 0; j < alike; ++j) index[i + j] = line.index + j * stride;
      for (const int end = i + alike; i < end; ++i) {
        table_offset[i] = line.table_offset;
        zero_point[i] = line.zero_point;
        code_sum[i] = line.code_sum;
        scale[i] = line.scale;
        bias[i] = line.bias;
      }
    }
  }
};

// Sums as [outer][inner], whose inner lines are neighbours in the output.
template <class Sum>
struct Patch {
  struct Span {
    const RowParamArrays<Sum>* lines;
    int first, count;
  };

  const Sum* sums;
  int64_t stride;
  Span outer, inner;
};

}  // namespace approx::cpu
