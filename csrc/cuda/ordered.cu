#include "accumulator/visit.h"
#include "cuda/compiled.h"
#include "cuda/ordered_chains.cuh"
#include "cuda/stages.h"

namespace approx::cuda {

void ordered(const Problem& problem, const Multiplier& multiplier,
             const OrderedSettings& settings) {
  using Path = OrderedSettings::Path;
  const bool is_direct = settings.path == Path::Direct;
  if (settings.path == Path::Floats) return chain_floats(problem, multiplier);
  if (!is_direct && settings.path != Path::General) {
    return chain_integers(problem, multiplier, settings);
  }
  using Tile = OrderedTile<AnyFloatProduct, FloatAdder, GeneralSums<FloatAdder>>;
  static_assert(Tile::kRows == kGeneralRows && Tile::kColumns == kGeneralColumns);

  Problem p = problem;
  const Spec& spec = multiplier.spec;
  const int rows = ceil_div(p.rows, is_direct ? 1 : kGeneralRows);
  const int columns = ceil_div(p.columns, is_direct ? 1 : kGeneralColumns);
  const unsigned blocks = ceil_div(p.groups * rows * columns, is_direct ? kOrderedThreads : 1);
  OrderedGrid grid{rows, columns, Schedule(p), code_dtype(spec, p.epilogue.dtype)};

  // A user's functor or adder has the members of the one that stands for it here.
  const auto run = [&](const void* built_in, auto functor, auto adder) {
    const bool is_compiled = spec.is_compiled() || p.accumulator.kind == AdderKind::Compiled;
    void* arguments[] = {&p, &grid, &functor, &adder};
    launch_erased({"ordered kernel", blocks, kOrderedThreads},
                  is_compiled ? find_ordered(spec, p.accumulator, is_direct) : built_in, arguments);
  };
  const auto run_built_in = [&]<class Functor, class Adder>(Functor functor, Adder adder) {
    const auto kernel =
        is_direct ? ordered_direct_kernel<Functor, Adder> : ordered_general_kernel<Functor, Adder>;
    run(reinterpret_cast<const void*>(kernel), functor, adder);
  };
  if (spec.is_float()) {
    const FloatAdder adder(p.accumulator);
    if (spec.is_compiled()) return run(nullptr, FloatOperands{}, adder);
    return run_built_in(AnyFloatProduct(multiplier), adder);
  }
  const AnyIntegerAdder adder{p.accumulator};
  if (spec.is_compiled()) return run(nullptr, IntegerOperands(spec.x, spec.w), adder);
  run_built_in(any_integer_product(multiplier), adder);
}

}  // namespace approx::cuda
