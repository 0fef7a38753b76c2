// The kernels for a functor (see multiplier/functor.h). NVRTC can compile this header, as C++20.
// All take the same arguments, and cuda/functions.h launches them.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/tiled.cuh"

namespace approx::cuda {

constexpr int kFunctionThreads = 256;

struct FunctionGrid {
  ReduceGrid reduce;
  TiledGrid tiled;
};

// A functor as the reduce kernel calls it.
template <class Functor>
struct OnCodes {
  using Code = typename Functor::Code;
  using Sum = typename Functor::Sum;
  using Partial = Sum;
  Functor functor;

  __device__ Sum operator()(Code x, Code w) const { return multiply_codes(functor, x, w); }
};

template <class Functor>
__global__ __launch_bounds__(kFunctionThreads) void function_reduce_kernel(
    const __grid_constant__ Stage stage, const __grid_constant__ FunctionGrid grid,
    Functor functor) {
  reduce_outputs(stage, grid.reduce, OnCodes<Functor>{functor});
}

// A thread to an output, for depthwise convolutions and other groups too small to fill a tile.
template <class Functor>
__global__ __launch_bounds__(kFunctionThreads) void function_direct_kernel(
    const __grid_constant__ Stage p, const __grid_constant__ FunctionGrid grid, Functor functor) {
  using Code = typename Functor::Code;
  using Sum = typename Functor::Sum;
  const int output = blockIdx.x * kFunctionThreads + threadIdx.x;
  if (output >= p.groups * p.rows * p.columns) return;
  const auto [rest, row] = grid.reduce.rows.divide(output);
  const auto [group, column] = grid.reduce.columns.divide(rest);
  const Code* window = p.x.of_group<Code>(group) + p.window.first_pixel(row) * p.channels;
  const Code* w = p.w.of_group<Code>(group) + column * p.padded_depth();

  Sum sum = 0;
#pragma unroll 3
  for (int k = 0; k < p.padded_depth(); ++k) {
    const auto [tap, channel] = grid.tiled.channels.divide(k);
    const Code* x = window + (p.window.tap_pixel(tap) * p.channels + channel);
    sum += multiply_codes(functor, __ldg(x), __ldg(w + k));
  }
  p.epilogue.store(sum, p.epilogue.rows.params<Sum>(group, row),
                   p.epilogue.columns.params<Sum>(group, column));
}

// kTile is Plan::tile: 64, or for floats also 128.
template <class Functor, int kTile>
__global__ __launch_bounds__(kFunctionThreads, 2) void function_tiled_kernel(
    const __grid_constant__ Stage stage, const __grid_constant__ FunctionGrid grid,
    Functor functor) {
  if constexpr (requires { Functor::kTableBytes; }) {
    // The tile's first barrier makes the copy visible.
    __shared__ uint4 table[Functor::kTableBytes / 16];
    for (int i = threadIdx.x; i < Functor::kTableBytes / 16; i += kFunctionThreads) {
      table[i] = __ldg(reinterpret_cast<const uint4*>(functor.table) + i);
    }
    functor.table = reinterpret_cast<const uint8_t*>(table);
  }
  Tiled<Functor, kTile>::run(stage, grid.tiled, functor);
}

}  // namespace approx::cuda
