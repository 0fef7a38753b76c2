// The direct kernel for a functor (see multiplier/functor.h): a thread to an output, for depthwise
// convolutions and other groups too small to fill a tile. The codes have their channels last.
#pragma once

#include "cuda/stage.h"
#include "multiplier/functor.h"

namespace approx::cuda {

constexpr int kDirectThreads = 256;

struct DirectGrid {
  Divisor rows, columns, channels;
};

template <class Functor>
__global__ __launch_bounds__(kDirectThreads) void direct_kernel(
    const __grid_constant__ Stage p, const __grid_constant__ DirectGrid grid, Functor functor) {
  using Code = typename Functor::Code;
  using Sum = typename Functor::Sum;
  const int output = blockIdx.x * kDirectThreads + threadIdx.x;
  if (output >= p.groups * p.rows * p.columns) return;
  const auto [rest, row] = grid.rows.divide(output);
  const auto [group, column] = grid.columns.divide(rest);
  const Code* window = p.x.of_group<Code>(group) + p.window.first_pixel(row) * p.channels;
  const Code* w = p.w.of_group<Code>(group) + column * p.padded_depth();

  Sum sum = 0;
#pragma unroll 3
  for (int k = 0; k < p.padded_depth(); ++k) {
    const auto [tap, channel] = grid.channels.divide(k);
    const Code* x = window + (p.window.tap_pixel(tap) * p.channels + channel);
    sum += multiply_codes(functor, __ldg(x), __ldg(w + k));
  }
  p.epilogue.store(sum, p.epilogue.rows.params<Sum>(group, row),
                   p.epilogue.columns.params<Sum>(group, column));
}

}  // namespace approx::cuda
