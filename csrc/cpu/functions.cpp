#include "cpu/functions.h"

#include "cpu/tiles.h"
#include "multiplier/visit.h"

namespace approx::cpu {
namespace {

template <class Sum>
void run_tiles(const Gemm& gemm, bool is_tiled, FunctionLoop loop, const void* functor) {
  const int slab = is_tiled ? kTiledDepth : 2048;
  const Extent rows{is_tiled ? kTiledRows : 32};
  const Extent columns = is_tiled ? Extent{256, kTiledLanes} : Extent{16};
  for_each_tile<Sum>(gemm, rows, columns, [&](const Tile<Sum>& tile) {
    thread_local Buffer<uint8_t> row_buffer, column_buffer;
    for (int64_t k = 0; k < gemm.depth(); k += slab) {
      const auto depth = static_cast<int>(lesser<int64_t>(slab, gemm.depth() - k));
      const auto lines = [&](const Band& band, Buffer<uint8_t>& buffer) {
        uint8_t* copy = buffer.reserve(band.count() * band.copy_stride(slab));
        const Slab codes = band.view(0, band.count(), k, depth, copy);
        return FunctionBlock::Lines{codes.codes, codes.stride, band.count()};
      };
      loop(functor, {lines(tile.rows, row_buffer), lines(tile.columns, column_buffer), depth,
                     tile.sums, tile.stride});
    }
  });
}

#ifdef __x86_64__
template <FunctionLoop kLoop>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(const void* functor,
                                                     const FunctionBlock& block) {
  kLoop(functor, block);
}
#endif

template <FunctionLoop kLoop>
FunctionLoop compiled_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa >= Isa::Avx2) return with_avx2<kLoop>;
#endif
  return kLoop;
}

}  // namespace

void run_function(const Gemm& gemm, const Plan& plan, FunctionLoop loop, const void* functor) {
  const auto run = gemm.multiplier.spec.is_float() ? run_tiles<float> : run_tiles<int64_t>;
  run(gemm, plan.kernel == Kernel::Tiled, loop, functor);
}

void multiply_function(const Gemm& gemm, const Plan& plan) {
  const auto run = [&]<class Functor>(const Functor& functor) {
    const auto loop = plan.kernel == Kernel::Reduce ? compiled_for<reduce_loop<Functor>>
                      : plan.swapped                ? compiled_for<tiled_loop<Functor, true>>
                                                    : compiled_for<tiled_loop<Functor, false>>;
    run_function(gemm, plan, loop(plan.isa), &functor);
  };
  if (gemm.multiplier.spec.is_float()) return visit_float_functor(gemm.multiplier, run);
  visit_integer_functor(gemm.multiplier, run);
}

}  // namespace approx::cpu
