// The reduce kernel: out[m][n] = bias[n] + sum over k of functor(x[m][k], w[n][k]).
//
// A team of warps walks K for one output. It sums within each warp by shuffles, and across the
// warps by a tree in shared memory. It reads the weights once, which is the limit for a few rows.
#pragma once

#include "cuda/shared_table.cuh"
#include "cuda/store.cuh"
#include "cuda/vector.cuh"
#include "multiplier/functor.h"

namespace approx::cuda {

struct ReduceGrid {
  Divisor rows, columns, vectors_per_tap;
  int team;  // ReduceSettings::warps_per_output
};

// A shared table leaves room for only one block on a multiprocessor, which must then be large.
template <bool kSharesTable>
constexpr int kReduceThreads = kSharesTable ? 1024 : 256;

// One lane's share of a dot product.
template <class Functor>
__device__ __forceinline__ typename Functor::Sum lane_sum(const Stage& p, const ReduceGrid& grid,
                                                          const Functor& functor, int group,
                                                          int row, int column, int lane) {
  using Code = typename Functor::Code;
  constexpr int kCount = 16 / sizeof(Code), kInFlight = 4;
  using Codes = Packed<Code>;
  const Code* x = p.x.of_group<Code>(group) + p.window.first_pixel(row) * p.padded_channels;
  const Code* w = p.w.of_group<Code>(group) + column * p.padded_depth();
  const int vectors = p.padded_depth() / kCount, lanes = grid.team * kWarp;

  typename Functor::Sum sum = 0;
  for (int first = lane; first < vectors; first += kInFlight * lanes) {
    Codes xs[kInFlight], ws[kInFlight];
    int counts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int v = first + i * lanes;
      counts[i] = 0;
      if (v >= vectors) continue;
      const auto [tap, vector] = grid.vectors_per_tap.divide(v);
      ws[i] = Codes::load(w + v * kCount);
      xs[i] = Codes::load(x + p.window.tap_pixel(tap) * p.padded_channels + vector * kCount);
      counts[i] = p.channels - vector * kCount;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      decltype(multiply_codes(functor, Code{}, Code{})) partial = 0;
      if (counts[i] >= kCount) {
#pragma unroll
        for (int j = 0; j < kCount; ++j) partial += multiply_codes(functor, xs[i][j], ws[i][j]);
      } else if (counts[i] > 0) {
#pragma unroll
        for (int j = 0; j < kCount - 1; ++j) {
          if (j < counts[i]) partial += multiply_codes(functor, xs[i][j], ws[i][j]);
        }
      }
      sum += partial;
    }
  }
  return sum;
}

template <class Functor, bool kSharesTable = false>
__global__ __launch_bounds__(kReduceThreads<kSharesTable>) void reduce_kernel(
    const __grid_constant__ Stage p, const __grid_constant__ ReduceGrid grid, Functor functor) {
  if constexpr (kSharesTable) {
    extern __shared__ uint4 shared_table[];
    share_table<kReduceThreads<true>>(functor, shared_table);
    __syncthreads();
  }
  using Sum = typename Functor::Sum;
  __shared__ Sum tree[kWarp];
  const int warp = threadIdx.x / kWarp, rank = warp % grid.team,
            teams = blockDim.x / kWarp / grid.team;
  const bool leads_warp = threadIdx.x % kWarp == 0;
  const int outputs = p.groups * p.rows * p.columns;

  for (int first = blockIdx.x * teams; first < outputs; first += gridDim.x * teams) {
    // Rows run fastest, so that neighbouring teams find the same weights in the cache.
    const int output = first + warp / grid.team;
    const auto [rest, row] = grid.rows.divide(min(output, outputs - 1));
    const auto [group, column] = grid.columns.divide(rest);
    Sum sum = warp_sum(
        lane_sum(p, grid, functor, group, row, column, rank * kWarp + threadIdx.x % kWarp));

    // Each level reads only the upper half of the level before, which nothing writes again.
    for (int half = grid.team / 2; half > 0; half /= 2) {
      if (leads_warp && half <= rank && rank < 2 * half) tree[warp] = sum;
      __syncthreads();
      if (leads_warp && rank < half) sum += tree[warp + half];
    }
    if (leads_warp && rank == 0 && output < outputs) {
      const auto a = p.epilogue.rows.params<Sum>(group, row);
      const auto b = p.epilogue.columns.params<Sum>(group, column);
      const Sum whole = p.epilogue.narrowed<Sum>(sum, a.table_offset, b.table_offset);
      with_store<Sum>(p, [&](const auto& store) { store(whole, a, b); });
    }
    if (grid.team > 1) __syncthreads();
  }
}

}  // namespace approx::cuda
