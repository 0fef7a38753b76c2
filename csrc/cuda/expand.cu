// Expands the columns' codes into terms, as [group][tile][pass][step][unit][column][16 bytes].
// That is the tensor cores' layout in shared memory, so a stage is one contiguous copy.
#include "cuda/fragments.cuh"
#include "cuda/launch.cuh"
#include "cuda/terms.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = kCodes;

struct ExpandGrid {
  Divisor tile, steps, tiles, vectors_per_tap;
  int count;
};

// A thread takes one step of one column. blockIdx.y is the pass.
template <int kWidth>
__global__ __launch_bounds__(kThreads) void expand_kernel(const __grid_constant__ Problem p,
                                                          Terms terms, ExpandGrid grid,
                                                          uint4* out) {
  __shared__ uint32_t table[kCodes];
  const int pass = blockIdx.y, item = blockIdx.x * kThreads + threadIdx.x;
  const auto [outer, in_tile] = grid.tile.divide(min(item, grid.count - 1));
  const auto [tile_index, step] = grid.steps.divide(outer);
  const auto [group, tile] = grid.tiles.divide(tile_index);
  const int column = min(tile * grid.tile.value() + column_at(in_tile), p.columns - 1);
  const uint8_t* w = p.w.of_group<uint8_t>(group) + column * p.padded_depth();

  // Terms past the last channel are zero, which silences whatever the rows hold there.
  Vector<uint8_t, kVectorCodes> codes[kStepVectors];
  int counts[kStepVectors];
#pragma unroll
  for (int lane = 0; lane < kStepVectors; ++lane) {
    const int v = (terms.first + step) * kStepVectors + lane,
              last = p.padded_depth() / kVectorCodes - 1;
    codes[lane] = Vector<uint8_t, kVectorCodes>::load(w + min(v, last) * kVectorCodes);
    counts[lane] =
        v > last ? 0 : p.channels - grid.vectors_per_tap.divide(v).remainder * kVectorCodes;
  }
  table[threadIdx.x] = terms_of(terms, pass, threadIdx.x);
  __syncthreads();
  if (item >= grid.count) return;

  constexpr int kUnits = 4 * kWidth;
  const int64_t step_index = (int64_t{tile_index} * gridDim.y + pass) * terms.count + step;
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    const auto word = [&](int lane) {
      return expanded_word<kWidth>(
          unit, [&](int i) { return i < counts[lane] ? table[codes[lane][i]] : 0; });
    };
    out[(step_index * kUnits + unit) * grid.tile.value() + in_tile] = {word(0), word(1), word(2),
                                                                       word(3)};
  }
}

}  // namespace

void expand(const Problem& p, const Terms& terms, int tile, void* expanded) {
  const int tiles = ceil_div(p.columns, tile), width = terms.passes.width;
  const ExpandGrid grid{tile, terms.count, tiles, p.padded_channels / kVectorCodes,
                        p.groups * tiles * terms.count * tile};
  const auto kernel = width == 4   ? expand_kernel<4>
                      : width == 2 ? expand_kernel<2>
                                   : expand_kernel<1>;
  launch({"expand kernel", dim3(ceil_div(grid.count, kThreads), terms.passes.count), kThreads},
         kernel, p, terms, grid, static_cast<uint4*>(expanded));
}

}  // namespace approx::cuda
