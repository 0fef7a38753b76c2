#include "cuda/launch_functor.cuh"
#include "cuda/stages.h"
#include "cuda/tiled.cuh"

namespace approx::cuda {

void tiled(const Stage& p, const Multiplier& multiplier, const TiledSettings& settings,
           const int* only_if) {
  const int size = settings.tile_size;
  const int row_tiles = ceil_div(p.rows, size), column_tiles = ceil_div(p.columns, size);
  const unsigned blocks = p.groups * row_tiles * column_tiles;
  const auto instantiate = [&](auto functor) {
    using Functor = decltype(functor);
    // The 64-bit sums of a larger tile would not fit the registers.
    constexpr int kLargest = sizeof(typename Functor::Sum) == 4 ? 128 : 64;
    return size == 128 ? tiled_kernel<Functor, kLargest> : tiled_kernel<Functor, 64>;
  };
  launch_functor({"tiled kernel", blocks, kTiledThreads}, p,
                 TiledGrid{row_tiles, column_tiles, p.channels, only_if}, multiplier,
                 size == 128 ? CompiledKernel::Tiled128 : CompiledKernel::Tiled64, instantiate);
}

}  // namespace approx::cuda
