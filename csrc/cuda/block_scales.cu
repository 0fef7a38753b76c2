// Quantising by blocks, and adding the blocks' scaled sums.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/teams.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256;

// A team past the end repeats the last block, so that whole warps reach the shuffles.
template <class Real>
__global__ __launch_bounds__(kThreads) void quantise_blocks_kernel(
    const __grid_constant__ BlockQuantiseProblem p, Team team) {
  const int64_t index = lesser(team.index(), p.rows * p.blocks - 1);
  p.quantise<Real>(index, team.lane(), team.lanes(), [&](float own) { return team.greatest(own); });
}

__global__ __launch_bounds__(kThreads) void add_blocks_kernel(
    const __grid_constant__ BlockAddProblem p) {
  const int64_t lines = p.groups * p.rows, outputs = lines * p.columns;
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at >= outputs) return;
  const int64_t row = at / p.columns, column = row / p.rows * p.columns + at - row * p.columns;
  float total = p.total[at];
#pragma unroll 4
  for (int64_t block = 0; block < p.blocks; ++block) {
    const int32_t word = __ldcs(static_cast<const int32_t*>(p.sums) + block * outputs + at);
    total = add_block(total, p.is_integer ? static_cast<float>(word) : bit_cast<float>(word),
                      p.x_scales[block * lines + row],
                      p.w_scales[block * p.groups * p.columns + column]);
  }
  p.total[at] = total;
}

}  // namespace

void quantise_blocks(const BlockQuantiseProblem& p) {
  const Team team(p.block / 8);
  const auto kernel = p.dtype == Dtype::Float32   ? quantise_blocks_kernel<float>
                      : p.dtype == Dtype::Float16 ? quantise_blocks_kernel<Float16>
                                                  : quantise_blocks_kernel<BFloat16>;
  launch({"block quantiser", team.grid(p.rows * p.blocks, kThreads), kThreads}, kernel, p, team);
}

void add_blocks(const BlockAddProblem& p) {
  const unsigned grid = ceil_div(p.groups * p.rows * p.columns, kThreads);
  launch({"block adder", grid, kThreads}, add_blocks_kernel, p);
}

}  // namespace approx::cuda
