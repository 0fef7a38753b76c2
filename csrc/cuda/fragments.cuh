// The epilogue of a tensor-core kernel, straight from the accumulators.
//
// An accumulator fragment gives a thread two adjacent columns of every eight. The kernels expand
// their columns in another order, so that those become four adjacent columns of every 16. A thread
// then stores whole vectors, and a quad of lanes whole sectors, with no pass through shared memory.
#pragma once

#include "cuda/copies.cuh"
#include "cuda/stage.h"
#include "cuda/tail.cuh"

namespace approx::cuda {

// The column of a tile that the tensor cores hold at a position.
__host__ __device__ constexpr int column_at(int position) {
  return (position & ~14) | (position & 6) << 1 | (position & 8) >> 2;
}

// How a kernel's sums leave it.
struct Destination {
  // Whether every four columns are an aligned vector of the output, as a tail needs them to be.
  bool has_vectors = false;
  bool has_tail = false;
  Tail tail;

  Destination(const Stage& stage, const Tail* fused) : has_tail(fused != nullptr) {
    const Epilogue& out = stage.epilogue;
    const OperandParams &rows = out.rows, &columns = out.columns;
    const int64_t pixel_stride = rows.per_image.value() > 1 ? rows.pixel_stride : 0;
    const int64_t steps =
        stage.columns | rows.image_stride | pixel_stride | rows.group_stride | columns.group_stride;
    has_vectors = !stage.adds && columns.per_image.value() == 1 && columns.image_stride == 1 &&
                  steps % 4 == 0 && reinterpret_cast<uintptr_t>(out.out) % 16 == 0;
    if (fused) tail = *fused;
  }
};

// The RowParams of a tile, in shared memory. Those of the columns lie field by field, so that one
// load fetches a field of four columns.
template <class Sum, int kRows, int kColumns>
struct alignas(16) TileParams {
  RowParams<Sum> rows[kRows];  // with a negative index past the last row
  Vector<Sum, 4> table_offsets[kColumns / 4], zero_points[kColumns / 4], code_sums[kColumns / 4];
  Vector<float, 4> scales[kColumns / 4], biases[kColumns / 4];
  int64_t indices[kColumns];  // negative past the last column

  // By kThreads threads, which then pass a barrier. What lies past the end repeats the last.
  template <int kThreads>
  __device__ __forceinline__ void fill(const Stage& stage, int group, int row, int column,
                                       int thread) {
    static_assert(kRows <= kThreads && kColumns <= kThreads);
    const Epilogue& epilogue = stage.epilogue;
    auto own = epilogue.rows.params<Sum>(group, min(row + thread % kRows, stage.rows - 1));
    const auto other =
        epilogue.columns.params<Sum>(group, min(column + thread % kColumns, stage.columns - 1));
    if (row + thread >= stage.rows) own.index = -1;
    if (thread < kRows) rows[thread] = own;
    if (thread >= kColumns) return;
    const int quartet = thread / 4, i = thread % 4;
    table_offsets[quartet][i] = other.table_offset;
    zero_points[quartet][i] = other.zero_point;
    code_sums[quartet][i] = other.code_sum;
    scales[quartet][i] = other.scale;
    biases[quartet][i] = other.bias;
    indices[thread] = column + thread < stage.columns ? other.index : -1;
  }

  // Stores a thread's share of the 32 columns from `first` on: the 16 accumulators of two rows.
  // With kHasVectors, the destination is known to have them.
  template <bool kHasVectors = false>
  __device__ __forceinline__ void store(const Stage& stage, const Destination& to,
                                        const Quantiser& quantiser, int row_a, int row_b, int first,
                                        Sum (&accumulators)[16]) const {
    const Epilogue& epilogue = stage.epilogue;
    const int quartets[2] = {first / 4 + static_cast<int>(threadIdx.x % 4),
                             first / 4 + static_cast<int>(threadIdx.x % 4) + 4};
    const RowParams<Sum> pair[2] = {rows[row_a], rows[row_b]};
    Runs<4, 4> runs;
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const int64_t own = pair[run % 2].index, other = indices[4 * quartets[run / 2]];
      runs.starts[run] = (own | other) < 0 ? -1 : own + other;
    }
    if (to.has_tail && first + 64 <= kColumns && indices[first + 63] >= 0)
      runs.prefetch(to.tail, 32);
    // Calls visit(n, sum, row, column) for output n of the runs.
    const auto for_each = [&](bool has_zero_points, const auto& visit) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int quartet = quartets[half];
        const Vector<Sum, 4> offset = table_offsets[quartet], none{};
        const Vector<Sum, 4> zero = has_zero_points ? zero_points[quartet] : none;
        const Vector<Sum, 4> codes = has_zero_points ? code_sums[quartet] : none;
        const Vector<float, 4> scale = scales[quartet], bias = biases[quartet];
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const int r = n / 4, i = n % 4;
          visit(8 * half + n, accumulators[8 * half + i / 2 * 4 + 2 * r + i % 2], pair[r],
                RowParams<Sum>{indices[4 * quartet + i], offset[i], zero[i], codes[i], scale[i],
                               bias[i]});
        }
      }
    };
    using Row = const RowParams<Sum>&;
    const auto put = [&]<class Out>(Out, const auto& values) {
      if (kHasVectors || to.has_vectors) {
        runs.store<Out>(epilogue.out, values);
      } else {
#pragma unroll
        for (int n = 0; n < 16; ++n) {
          const int64_t own = pair[n / 4 % 2].index, other = indices[4 * quartets[n / 8] + n % 4];
          if ((own | other) < 0) continue;
          static_cast<Out*>(epilogue.out)[own + other] = static_cast<Out>(values[n]);
        }
      }
    };

    if constexpr (!SumTraits<Sum>::kIsFloat) {
      if (epilogue.narrowing.exists()) {
        for_each(false, [&](int, Sum& sum, Row a, Row b) {
          sum = epilogue.narrowed(sum, a.table_offset, b.table_offset);
        });
      }
      if (!is_float(epilogue.dtype)) {
        decltype(SumTraits<Sum>::widen(0)) sums[16];
        for_each(false, [&](int n, Sum sum, Row a, Row b) { sums[n] = raw_output(sum, a, b); });
        return epilogue.dtype == Dtype::Int32 ? put(int32_t{}, sums) : put(int64_t{}, sums);
      }
    }
    float values[16];
    const auto find = [&](int n, Sum sum, Row a, Row b) { values[n] = real_output(sum, a, b); };
    if (epilogue.has_zero_points()) {
      for_each(true, find);
    } else {
      for_each(false, find);
    }
    if (to.has_tail) return runs.apply(to.tail, quantiser, values);
    visit_float(epilogue.dtype, [&](auto type) { put(type, values); });
  }
};

// Copies accumulators [16 * part, 16 * part + 16). A loop over `part` can thus stay rolled, which
// keeps the epilogue within the instruction cache.
template <class Sum, int kCount>
__device__ __forceinline__ void select_part(const Sum (&all)[kCount], int part, Sum (&own)[16]) {
#pragma unroll
  for (int p = 0; p < kCount / 16; ++p) {
    if (p != part) continue;
#pragma unroll
    for (int i = 0; i < 16; ++i) own[i] = all[16 * p + i];
    asm volatile("");  // A branch, rather than 16 selections for every part.
  }
}

// Starts a tile's residual on its way to the L2 cache. Each thread names one row.
__device__ __forceinline__ void prefetch_residual(const Stage& stage, const Destination& to,
                                                  int group, int row, int column, int columns) {
  if (!to.has_tail || !to.tail.residual || row >= stage.rows) return;
  const int size = size_of(to.tail.dtype), bytes = min(columns, stage.columns - column) * size;
  const char* first = static_cast<const char*>(to.tail.residual) +
                      (stage.epilogue.rows.index(group, row) + column) * size;
  for (int at = 0; at < bytes; at += 128) prefetch(first + at);
}

}  // namespace approx::cuda
