// The tiled kernel: a functor's products on a block of operands that were decoded once.
#include <type_traits>

#include "cpu/blocks.h"
#include "cpu/compiled.h"
#include "multiplier/visit.h"

namespace approx::cpu {
namespace {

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
void tiled_loop(const void* erased, const Block& block) {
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
    const Code* codes = block.rows.row<Code>(r);
    for (int k = 0; k < depth; ++k) {
      rows[r][k] = kSwapped ? functor.decode_w(codes[k]) : functor.decode_x(codes[k]);
    }
  }

  for (int first = 0; first < block.columns.count; first += kTiledLanes) {
    // Each word of an operand has a plane of its own, which loads as whole vectors.
    alignas(64) uint32_t columns[kTiledDepth][kWords][kTiledLanes];
    for (int lane = 0; lane < kTiledLanes; ++lane) {
      const Code* codes = block.columns.row<Code>(lesser(first + lane, block.columns.count - 1));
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

}  // namespace

void tiled(const Gemm& gemm, const TiledSettings& settings) {
  if (gemm.multiplier.spec.is_compiled()) return tiled_compiled(gemm, settings);
  visit_function(gemm.multiplier, [&]<class Functor>(const Functor& functor) {
    const BlockLoop loop = settings.swapped
                               ? compiled_for<tiled_loop<Functor, true>>(settings.isa)
                               : compiled_for<tiled_loop<Functor, false>>(settings.isa);
    for_each_block<typename Functor::Sum>(gemm, kTiledBlocking, loop, &functor);
  });
}

}  // namespace approx::cpu
