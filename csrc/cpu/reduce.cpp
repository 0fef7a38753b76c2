// The reduce kernel: each output is a sum along K, with nothing prepared. It serves a few rows.
#include "cpu/functors.h"
#include "cpu/tiles.h"
#include "cpu/vectors.h"

namespace approx::cpu {
namespace {

// Floats are summed in a fixed number of lanes and then by a tree, so that the loop vectorises and
// the order of the additions is the same on every machine.
template <class Functor, class Code = typename Functor::Code, class Sum = typename Functor::Sum>
Sum sum_in_lanes(const Functor& functor, const Code* x, const Code* w, int depth) {
  constexpr int kLanes = 16;
  Sum lanes[kLanes] = {};
  int k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += functor(x[k + lane], w[k + lane]);
  }
  for (int lane = 0; k + lane < depth; ++lane) lanes[lane] += functor(x[k + lane], w[k + lane]);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// Several columns share each code of the row, and so the row of the table that it selects.
template <int kColumns, class Functor, class Code, class Sum>
void add_columns(Functor functor, const Code* x, const Code* w, int64_t stride, int depth,
                 Sum* sums) {
  Sum totals[kColumns] = {};
  for (int k = 0; k < depth; ++k) {
    for (int c = 0; c < kColumns; ++c) {
      totals[c] += functor(x[k], w[c * stride + k]);
      keep_scalar(totals[c]);
    }
  }
  for (int c = 0; c < kColumns; ++c) sums[c] += totals[c];
}

template <class Functor, class Sum = typename Functor::Sum>
void sum_tile(const Functor& functor, const Tile<Sum>& tile) {
  using Code = typename Functor::Code;
  constexpr bool kIsFloat = SumTraits<Sum>::kIsFloat;
  // Floats stream best in long runs. The table rows of 32 codes stay in the first-level cache while
  // all the columns pass.
  constexpr int kSlab = kIsFloat ? 2048 : 32;
  thread_local Buffer<uint8_t> x_buffer, w_buffer;
  const int rows = tile.rows.count(), columns = tile.columns.count();
  const int64_t depth = tile.rows.operand().depth();
  const int64_t line_bytes = tile.rows.copy_stride(kSlab);
  uint8_t* x_copy = x_buffer.reserve(rows * line_bytes);
  uint8_t* w_copy = w_buffer.reserve(columns * line_bytes);

  for (int64_t k = 0; k < depth; k += kSlab) {
    const auto count = static_cast<int>(lesser<int64_t>(kSlab, depth - k));
    const Slab xs = tile.rows.view(0, rows, k, count, x_copy);
    const Slab ws = kIsFloat ? tile.columns.view(0, columns, k, count, w_copy)
                             : tile.columns.copy(0, columns, k, count, w_copy);
    const auto* w = reinterpret_cast<const Code*>(ws.codes);
    const int64_t stride = ws.stride / int64_t{sizeof(Code)};
    for (int r = 0; r < rows; ++r) {
      const auto* x = reinterpret_cast<const Code*>(xs.codes + r * xs.stride);
      Sum* sums = tile.sums + r * tile.stride;
      int c = 0;
      if constexpr (kIsFloat) {
        for (; c < columns; ++c) sums[c] += sum_in_lanes(functor, x, w + c * stride, count);
      } else {
        for (; c + 4 <= columns; c += 4) {
          add_columns<4>(functor, x, w + c * stride, stride, count, sums + c);
        }
        for (; c < columns; ++c) add_columns<1>(functor, x, w + c * stride, 0, count, sums + c);
      }
    }
  }
}

}  // namespace

void reduce(const Gemm& gemm) {
  visit_functor<kX>(gemm, [&]<class Functor>(const Functor& functor) {
    using Sum = typename Functor::Sum;
    const Extent columns{SumTraits<Sum>::kIsFloat ? 16 : kReduceTile.columns, 4};
    for_each_tile<Sum>(gemm, {kReduceTile.rows}, columns,
                       [&](const Tile<Sum>& tile) { sum_tile(functor, tile); });
  });
}

}  // namespace approx::cpu
