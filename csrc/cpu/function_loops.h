// The inner loops for a functor (see multiplier/functor.h). They call nothing else in the library,
// so a shared object of its own can instantiate them.
#pragma once

#include <type_traits>

#include "multiplier/functor.h"

namespace approx::cpu {

// sums[row][column] += the products of `depth` codes of that row and that column.
struct FunctionBlock {
  struct Lines {
    const uint8_t* codes;
    int64_t stride;  // in bytes
    int count;

    template <class Code>
    const Code* line(int i) const {
      return reinterpret_cast<const Code*>(codes + i * stride);
    }
  };

  Lines rows, columns;
  int depth;
  void* sums;
  int64_t stride;
};

using FunctionLoop = void (*)(const void* functor, const FunctionBlock& block);

// The most rows and the greatest depth of a block of the tiled loop.
constexpr int kTiledRows = 128, kTiledDepth = 32;

// Columns that the tiled loop sums side by side: enough vectors to hide an addition's latency.
constexpr int kTiledLanes = 32;

// The rows are the activations. Sums run in a fixed number of lanes and then a tree, so that the
// loop vectorises and the order of the additions is the same on every machine.
template <class Functor>
void reduce_loop(const void* erased, const FunctionBlock& block) {
  using Code = typename Functor::Code;
  using Sum = typename Functor::Sum;
  constexpr int kLanes = 16;
  const Functor functor = *static_cast<const Functor*>(erased);
  for (int r = 0; r < block.rows.count; ++r) {
    for (int c = 0; c < block.columns.count; ++c) {
      const Code *x = block.rows.line<Code>(r), *w = block.columns.line<Code>(c);
      Sum lanes[kLanes] = {};
      int left = block.depth;
      for (; left >= kLanes; left -= kLanes, x += kLanes, w += kLanes) {
#pragma GCC unroll 1
        for (int i = 0; i < kLanes; ++i) lanes[i] += multiply_codes(functor, x[i], w[i]);
      }
#pragma GCC unroll 1
      for (int i = 0; i < left; ++i) lanes[i] += multiply_codes(functor, x[i], w[i]);
      for (int half = kLanes / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
      }
      static_cast<Sum*>(block.sums)[r * block.stride + c] += lanes[0];
    }
  }
}

// Field by field, since g++ does not vectorise a copy of all eight bytes.
template <class Operand>
Operand assemble(const uint32_t (*planes)[kTiledLanes], int lane) {
  if constexpr (sizeof(Operand) == 4) {
    return bit_cast<Operand>(planes[0][lane]);
  } else {
    const auto [first, second] = Operand{};
    return {bit_cast<std::remove_const_t<decltype(first)>>(planes[0][lane]),
            bit_cast<std::remove_const_t<decltype(second)>>(planes[1][lane])};
  }
}

// Decodes each code once, and runs vectors along the columns. With kSwapped, the rows are the
// weights. A row of sums has room for a whole number of kTiledLanes.
template <class Functor, bool kSwapped>
void tiled_loop(const void* erased, const FunctionBlock& block) {
  using Code = typename Functor::Code;
  using Sum = typename Functor::Sum;
  using Operand = typename Functor::Operand;
  constexpr int kWords = sizeof(Operand) / 4;
  struct Words {
    uint32_t at[kWords];
  };
  const Functor functor = *static_cast<const Functor*>(erased);
  const int depth = block.depth;

  Operand rows[kTiledRows][kTiledDepth];
  for (int r = 0; r < block.rows.count; ++r) {
    const Code* codes = block.rows.line<Code>(r);
    for (int k = 0; k < depth; ++k) {
      rows[r][k] = kSwapped ? functor.decode_w(codes[k]) : functor.decode_x(codes[k]);
    }
  }

  for (int first = 0; first < block.columns.count; first += kTiledLanes) {
    // Each word of an operand has a plane of its own, which loads as whole vectors.
    alignas(64) uint32_t columns[kTiledDepth][kWords][kTiledLanes];
    for (int lane = 0; lane < kTiledLanes; ++lane) {
      const Code* codes = block.columns.line<Code>(lesser(first + lane, block.columns.count - 1));
      for (int k = 0; k < depth; ++k) {
        const auto words =
            bit_cast<Words>(kSwapped ? functor.decode_x(codes[k]) : functor.decode_w(codes[k]));
        for (int i = 0; i < kWords; ++i) columns[k][i][lane] = words.at[i];
      }
    }
    for (int r = 0; r < block.rows.count; ++r) {
      Sum totals[kTiledLanes] = {};
      for (int k = 0; k < depth; ++k) {
        const Operand row = rows[r][k];
        for (int lane = 0; lane < kTiledLanes; ++lane) {
          const auto column = assemble<Operand>(columns[k], lane);
          totals[lane] += kSwapped ? functor(column, row) : functor(row, column);
        }
      }
      Sum* sums = static_cast<Sum*>(block.sums) + r * block.stride + first;
      for (int lane = 0; lane < kTiledLanes; ++lane) sums[lane] += totals[lane];
    }
  }
}

}  // namespace approx::cpu
