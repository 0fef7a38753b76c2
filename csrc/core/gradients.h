// The problems of the backward pass, with all of their arithmetic. A kernel only deals out the
// work.
#pragma once

#include "core/geometry.h"

namespace approx {

// A pass over real values and an output that share one dense layout. Counts may pass 2^31.
struct ElementProblem {
  const void* values;
  void* out;
  Dtype dtype, out_dtype;  // never Float64
  int64_t count;
  Axis group, image;  // where the indices of the scales lie in that layout
  Scales scales;
  CodeFormat format;

  // Elements share a scale in aligned runs of this length.
  AL_HOST_DEVICE int64_t run() const {
    return lesser(group.size > 1 ? group.stride : count, image.size > 1 ? image.stride : count);
  }

  AL_HOST_DEVICE Quantiser quantiser_at(int64_t element) const {
    const auto index = [=](Axis axis) {
      return axis.size > 1 ? element / axis.stride % axis.size : 0;
    };
    return {scales.at(index(group), index(image)), format};
  }
};

// out = scale * (map[code] - zero point). NaN and Inf stay as they are.
struct DequantiseProblem : ElementProblem {
  const float* map;  // indexed by bit pattern; null leaves each code as it is
  int map_size;      // that of the circuit's input, which may be wider than the format

  AL_HOST_DEVICE float mapped(int code) const {
    return map ? map[code & (map_size - 1)] : static_cast<float>(code);
  }

  AL_HOST_DEVICE float operator()(const Quantiser& quantiser, float value) const {
    const float result = quantiser.scale * (mapped(quantiser.code(value)) - quantiser.zero);
    return is_finite(value) ? result : value;
  }
};

// Zeroes `out`, a gradient of the values' dtype, where the quantiser clips them.
struct MaskProblem : ElementProblem {};

// The two passes around the ordinary products that stand for a gradient table of low rank. The
// values are contiguous, and what they stack to has each element's terms side by side.
struct TermsProblem : ElementProblem {
  const float* maps;  // [code][term], by bit pattern
  int map_size, terms;

  AL_HOST_DEVICE const float* row_of(const Quantiser& quantiser, float value) const {
    return maps + int64_t{quantiser.code(value) & (map_size - 1)} * terms;
  }
};

// out[i][term] = scale * maps[code][term], less scale * zero point for the first term.
struct StackProblem : TermsProblem {
  AL_HOST_DEVICE static float entry(const float* row, int term, float scale, float zero) {
    return scale * (row[term] - (term == 0 ? zero : 0));
  }
};

// out[i] = sum over terms of maps[code][term] * stacked[i][term]. `out` has the values' dtype.
struct UnstackProblem : TermsProblem {
  const void* stacked;  // of out_dtype

  template <class Value, class Term>
  AL_HOST_DEVICE void compute(const Quantiser& quantiser, int64_t i) const {
    const float* row = row_of(quantiser, static_cast<float>(static_cast<const Value*>(values)[i]));
    const Term* own = static_cast<const Term*>(stacked) + i * terms;
    float sum = 0;
    for (int term = 0; term < terms; ++term) sum += row[term] * static_cast<float>(own[term]);
    static_cast<Value*>(out)[i] = Value(sum);
  }
};

// Calls visitor(T{}) for the type T of values that are quantised.
template <class Visitor>
void visit_quantisable(Dtype dtype, const Visitor& visitor) {
  if (dtype == Dtype::Float32) return visitor(float{});
  if (dtype == Dtype::Float16) return visitor(Float16{});
  visitor(BFloat16{});
}

// out[g][a][k] = sum over b of grad[g][b][a] * scale[b] * (table[q[g][b][k]][p[g][a][k]] - zero[b])
//
// The codes p belong to the operand that gets the gradient. The codes q, the scales and the zero
// points belong to the other. Its rows are cut into slices, each with an output of its own, so that
// few outputs still fill a device without atomics, whose order would vary from run to run.
struct LookupProblem {
  static constexpr int kWidth = 16;  // codes in one load

  struct alignas(kWidth) Run {
    uint32_t words[kWidth / 4];

    AL_HOST_DEVICE uint32_t operator[](int i) const { return words[i / 4] >> (8 * (i % 4)); }
  };

  struct alignas(16) Sums {
    float items[kWidth];
  };

  int64_t groups, p_rows, q_rows, runs;  // a row has runs * kWidth codes
  int64_t slices;
  const float* grad;
  const Run *p, *q;
  const float* table;
  int p_bits, q_bits;  // of the table's sides
  Scales q_scales;
  Sums* out;  // [slice][g][a][run]

  AL_HOST_DEVICE int64_t items() const { return slices * groups * runs * p_rows; }

  // Neighbouring items differ in a, so a warp's look-ups fall in one row of the table: a few cache
  // lines. The whole table is too large for shared memory.
  AL_HOST_DEVICE void compute(int64_t item) const {
    const int64_t a = item % p_rows, run = item / p_rows % runs, part = item / p_rows / runs;
    const int64_t g = part % groups, length = ceil_div(q_rows, slices);
    const int64_t first = part / groups * length, last = lesser(first + length, q_rows);
    const uint32_t p_mask = (1U << p_bits) - 1, q_mask = (1U << q_bits) - 1;
    const Run own = p[(g * p_rows + a) * runs + run];
    Sums sums{};
    for (int64_t b = first; b < last; ++b) {
      const QuantParams params = q_scales.at(g, b);
      const auto zero = static_cast<float>(params.zero_point);
      const float factor = grad[(g * q_rows + b) * p_rows + a] * params.scale;
      const Run other = q[(g * q_rows + b) * runs + run];
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
      for (int i = 0; i < kWidth; ++i) {
        const float entry = table[(other[i] & q_mask) << p_bits | (own[i] & p_mask)];
        sums.items[i] += factor * (entry - zero);
      }
    }
    out[(part * p_rows + a) * runs + run] = sums;
  }
};

}  // namespace approx
