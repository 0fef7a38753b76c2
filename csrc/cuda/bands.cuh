// The order in which a GEMM takes its tiles.
#pragma once

namespace approx::cuda {

// Bands of kBand row tiles keep what a wave reads within the L2 cache.
template <int kBand>
struct BandedTile {
  int group, row, column;

  __device__ BandedTile(unsigned index, int rows, int columns) {
    const int tile = index % (rows * columns), band = tile / (kBand * columns) * kBand;
    const int height = min(kBand, rows - band), within = tile - band * columns;
    group = index / (rows * columns);
    row = band + within % height;
    column = within / height;
  }
};

}  // namespace approx::cuda
