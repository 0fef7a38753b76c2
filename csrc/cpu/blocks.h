// Cache blocking for the reduce and tiled kernels: cuts each tile along K, and hands the blocks to
// an inner loop. The loop is called through a pointer, so this code exists once for all functors.
#pragma once

#include "cpu/tiles.h"

namespace approx::cpu {

// sums[row][column] += the products of `depth` codes of that row and that column.
struct Block {
  // Of either operand: a column of the output is a row of the other one.
  struct Rows {
    const uint8_t* codes;
    int64_t stride;  // in bytes
    int count;

    template <class Code>
    const Code* row(int i) const {
      return reinterpret_cast<const Code*>(codes + i * stride);
    }
  };

  Rows rows, columns;
  int depth;
  void* sums;
  int64_t stride;
};

using BlockLoop = void (*)(const void* functor, const Block& block);

struct Blocking {
  Extent rows, columns;
  int depth;                   // It decides the order of a sum of floats, and so its last bits.
  bool packs_columns = false;  // into a dense buffer, even where they could be read in place
};

// Long runs along K suit the hardware prefetcher.
constexpr Blocking kReduceBlocking{{kReduceTile.rows}, {16}, 2048};

// The tiled kernel sums kTiledLanes columns side by side: enough vectors to hide an addition's
// latency.
constexpr int kTiledRows = 128, kTiledDepth = 32, kTiledLanes = 32;
constexpr Blocking kTiledBlocking{{kTiledRows}, {256, kTiledLanes}, kTiledDepth};

// Sum is uint32_t, int64_t, float or double.
template <class Sum>
void for_each_block(const Gemm& gemm, const Blocking& blocking, BlockLoop loop,
                    const void* functor);

#ifdef __x86_64__
template <BlockLoop kLoop>
[[gnu::target("avx2"), gnu::flatten]] static void with_avx2(const void* functor,
                                                            const Block& block) {
  kLoop(functor, block);
}
#endif

// The copy of a loop that the compiler has vectorised for an instruction set.
template <BlockLoop kLoop>
static BlockLoop compiled_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa >= Isa::Avx2) return with_avx2<kLoop>;
#endif
  return kLoop;
}

}  // namespace approx::cpu
