// The tiled kernel: a functor's products (see multiplier/functor.h) on the ordinary cores.
//
// A block of 16 x 16 threads sums a square of outputs. It decodes a few codes of each row and
// column into shared memory, while the next ones are on their way. K runs over taps and unpadded
// channels.
#pragma once

#include "cuda/shared_table.cuh"
#include "cuda/store.cuh"
#include "cuda/vector.cuh"
#include "multiplier/functor.h"

namespace approx::cuda {

constexpr int kTiledThreads = 256;

struct TiledGrid {
  Divisor row_tiles, column_tiles, channels;
  const int* only_if;  // If it is given and holds 0, the kernel does nothing.
};

template <class Functor, int kTile>
class Tiled {
  using Code = typename Functor::Code;
  using Operand = typename Functor::Operand;
  using Sum = typename Functor::Sum;

  static constexpr int kSide = 16, kThreads = kSide * kSide;
  static_assert(kThreads == kTiledThreads);
  static constexpr int kOwn = kTile / kSide;  // rows, and columns, of a thread
  static constexpr int kRun = 16 / sizeof(Operand);
  // A thread fetches one k of kFetches rows and as many columns.
  static constexpr int kFetches = 4, kStep = kFetches * kThreads / kTile;
  static constexpr int kStoredRows = 4096 / kTile;  // as many as shared memory holds
  static constexpr bool kHasFastRange = requires(Code code) { Functor::in_fast_range(code); };

  using Run = Vector<Operand, kRun>;
  using Outputs = Tile<Sum, kStoredRows, kTile, kThreads>;

  // The spare run spreads the values of k, which neighbouring lanes write, over the banks.
  struct Operands {
    Run x[kStep][kTile / kRun + 1], w[kStep][kTile / kRun + 1];
    int x_starts[kTile], w_starts[kTile];  // the sums leave no registers for them
  };

  // A thread's lines come in runs, so that neighbouring lanes read neighbouring runs.
  __device__ static int line_of(int thread, int i) {
    return (i / kRun * kSide + thread) * kRun + i % kRun;
  }

 public:
  __device__ __forceinline__ static void run(const Stage& p, const TiledGrid& grid,
                                             const Functor& functor) {
    __shared__ union {
      Operands operands;
      Outputs outputs;
    } shared;
    const auto columns = grid.column_tiles.divide(blockIdx.x);
    const auto rows = grid.row_tiles.divide(columns.quotient);
    const int group = rows.quotient, row = rows.remainder * kTile;
    const int column = columns.remainder * kTile;

    Sum sums[kOwn][kOwn] = {};
    add_products(p, grid, functor, group, row, column, shared.operands, sums);

    const int down = threadIdx.x / kSide, across = threadIdx.x % kSide;
#pragma unroll 1
    for (int first = 0; first < kTile && row + first < p.rows; first += kStoredRows) {
      __syncthreads();
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
        const int at = line_of(down, r) - first;
        if (at < 0 || at >= kStoredRows) continue;
#pragma unroll
        for (int c = 0; c < kOwn; ++c) shared.outputs.sums[at][line_of(across, c)] = sums[r][c];
      }
      shared.outputs.store(p, {group, row + first, p.rows, column, true});
    }
  }

 private:
  __device__ __forceinline__ static void add_products(const Stage& p, const TiledGrid& grid,
                                                      const Functor& functor, int group, int row,
                                                      int column, Operands& operands,
                                                      Sum (&sums)[kOwn][kOwn]) {
    const int depth = p.window.taps * p.channels, own_k = threadIdx.x % kStep;
    const auto fetched_line = [](int i) -> int { return (i * kThreads + threadIdx.x) / kStep; };
    const Code* x = p.x.of_group<Code>(group);
    const Code* w = p.w.of_group<Code>(group);

    // Lines and values of k past the end repeat the last one, and reach no output.
    if (const int i = threadIdx.x; i < kTile) {
      operands.x_starts[i] = p.window.first_pixel(min(row + i, p.rows - 1)) * p.padded_channels;
      operands.w_starts[i] = min(column + i, p.columns - 1) * p.padded_depth();
    }
    __syncthreads();
    Code x_codes[kFetches], w_codes[kFetches];
    const auto fetch = [&](int first) {
      const int k = min(first + own_k, depth - 1);
      const auto tap = grid.channels.divide(k);
      const int offset = p.window.tap_pixel(tap.quotient) * p.padded_channels + tap.remainder;
      const int padded_k = tap.quotient * p.padded_channels + tap.remainder;
#pragma unroll
      for (int i = 0; i < kFetches; ++i) {
        x_codes[i] = __ldg(x + (operands.x_starts[fetched_line(i)] + offset));
        w_codes[i] = __ldg(w + (operands.w_starts[fetched_line(i)] + padded_k));
      }
    };

    bool in_fast_range = true;
    fetch(0);
#pragma unroll 1
    for (int first = 0; first < depth; first += kStep) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kFetches; ++i) {
        const int line = fetched_line(i);
        operands.x[own_k][line / kRun][line % kRun] = functor.decode_x(x_codes[i]);
        operands.w[own_k][line / kRun][line % kRun] = functor.decode_w(w_codes[i]);
        if constexpr (kHasFastRange)
          in_fast_range &= Functor::in_fast_range(x_codes[i]) & Functor::in_fast_range(w_codes[i]);
      }
      if constexpr (kHasFastRange) {
        in_fast_range = __syncthreads_and(in_fast_range);
      } else {
        __syncthreads();
      }
      fetch(first + kStep);
      const int count = min(kStep, depth - first);
      if (kHasFastRange && in_fast_range) {
#pragma unroll 2
        for (int k = 0; k < count; ++k)
          add_outer_product<kHasFastRange>(functor, operands, k, sums);
      } else {
#pragma unroll 1
        for (int k = 0; k < count; ++k) add_outer_product<false>(functor, operands, k, sums);
      }
    }
  }

  // A warp holds only two rows at a time, so its look-ups fall in two rows of a table.
  template <bool kInFastRange>
  __device__ __forceinline__ static void add_outer_product(const Functor& functor,
                                                           const Operands& operands, int k,
                                                           Sum (&sums)[kOwn][kOwn]) {
    Run x[kOwn / kRun], w[kOwn / kRun];
#pragma unroll
    for (int i = 0; i < kOwn / kRun; ++i) {
      x[i] = operands.x[k][i * kSide + threadIdx.x / kSide];
      w[i] = operands.w[k][i * kSide + threadIdx.x % kSide];
    }
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
#pragma unroll
      for (int c = 0; c < kOwn; ++c) {
        const Operand a = x[r / kRun][r % kRun], b = w[c / kRun][c % kRun];
        if constexpr (kInFastRange) {
          sums[r][c] = functor.add_fast(a, b, sums[r][c]);
        } else {
          sums[r][c] += functor(a, b);
        }
      }
    }
  }
};

// kTile is TiledSettings::tile_size.
template <class Functor, int kTile>
__global__ __launch_bounds__(kTiledThreads,
                             2) void tiled_kernel(const __grid_constant__ Stage stage,
                                                  const __grid_constant__ TiledGrid grid,
                                                  Functor functor) {
  if (grid.only_if && *grid.only_if == 0) return;
  if constexpr (requires { Functor::kTableBytes; }) {
    __shared__ uint4 table[Functor::kTableBytes / 16];
    share_table<kTiledThreads>(functor, table);  // The tile's first barrier makes it visible.
  }
  Tiled<Functor, kTile>::run(stage, grid, functor);
}

}  // namespace approx::cuda
