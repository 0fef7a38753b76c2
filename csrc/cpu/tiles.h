// Cuts a product into tiles, has a kernel sum each one, and writes the outputs.
//
// One thread sums a tile over the whole of K, so no result depends on the number of threads.
#pragma once

#include <algorithm>
#include <functional>

#include "cpu/gemm.h"
#include "cpu/threads.h"

namespace approx::cpu {

// The most lines of a tile, and the multiple to which a kernel may round them up.
struct Extent {
  int most, step = 1;
};

template <class Sum>
struct Tile {
  const Band &rows, &columns;
  Sum* sums;  // [row][column], zero at first
  int64_t stride, size;
};

template <class Sum>
using TileKernel = std::function<void(const Tile<Sum>&)>;

// Sum is uint32_t, int64_t, float or double.
template <class Sum>
void for_each_tile(const Gemm& gemm, Extent rows, Extent columns, const TileKernel<Sum>& kernel);

// Lets a kernel that sums in 32 bits fill a wide tile. add(part, k, depth) adds products k to
// k + depth to `part`, which is then worth `weight` times its value.
template <class Add>
void add_in_rounds(const Tile<int64_t>& tile, int64_t weight, const Add& add) {
  // So many 16-bit entries, or products of kMaxTerms terms, stay within an int32.
  constexpr int64_t kRound = 2048;
  static_assert(kRound * kMaxTerms * 128 * 128 <= INT32_MAX);
  thread_local Buffer<uint32_t> buffer;
  const Tile<uint32_t> part{tile.rows, tile.columns, buffer.reserve(tile.size), tile.stride,
                            tile.size};
  const int64_t depth = tile.rows.operand().depth();
  for (int64_t k = 0; k < depth; k += kRound) {
    std::fill_n(part.sums, part.size, 0);
    add(part, k, lesser(kRound, depth - k));
    for (int64_t i = 0; i < part.size; ++i) {
      tile.sums[i] += static_cast<int32_t>(part.sums[i]) * weight;
    }
  }
}

}  // namespace approx::cpu
