// The epilogue's lines with one array to a field, so that a loop over them vectorises.
#pragma once

#include "core/epilogue.h"
#include "core/plan_cpu.h"

namespace approx::cpu {

template <class Sum>
struct Lines {
  // Arrays that lie a multiple of 4 KiB apart would compete for the same cache sets.
  static constexpr int kLength = kMaxLines + 16;

  int64_t index[kLength];
  Sum extra[kLength], zero[kLength], codes[kLength];
  float scale[kLength];
  typename SumTraits<Sum>::Real bias[kLength];

  Line<Sum> operator[](int64_t i) const {
    return {index[i], extra[i], zero[i], codes[i], scale[i], bias[i]};
  }

  // Lines first to first + count of a side, without their LineSums. Neighbours mostly share a
  // range, and then its divisions are done once.
  void fill(const Side& side, int group, int first, int count) {
    const bool one_range = side.ranges.data == nullptr || side.ranges.image_stride == 0;
    const int pixels = side.per_image.value();
    const int64_t stride = side.stride();
    for (int i = 0; i < count;) {
      const Line<Sum> line = side.line<Sum>(group, first + i, LineSums{});
      int alike = pixels - side.per_image.divide(first + i).remainder;
      if (pixels == 1 && one_range) alike = count;
      alike = side.bias ? 1 : lesser(alike, count - i);
      for (int j = 0; j < alike; ++j) index[i + j] = line.index + j * stride;
      for (const int end = i + alike; i < end; ++i) {
        extra[i] = line.extra;
        zero[i] = line.zero;
        codes[i] = line.codes;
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
    const Lines<Sum>* lines;
    int first, count;
  };

  const Sum* sums;
  int64_t stride;
  Span outer, inner;
};

}  // namespace approx::cpu
