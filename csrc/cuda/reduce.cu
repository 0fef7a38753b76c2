#include "cuda/launch_functor.cuh"
#include "cuda/reduce.cuh"
#include "cuda/stages.h"

namespace approx::cuda {
namespace {

ReduceGrid grid_of(const Problem& p, int code_bytes, const ReduceSettings& settings) {
  return {p.rows, p.columns, p.padded_channels / (kVectorBytes / code_bytes),
          settings.warps_per_output};
}

// Blocks loop over the outputs, so there may be fewer blocks than the outputs would fill.
Launch config_of(const Problem& p, const ReduceSettings& settings, int threads, int most_blocks,
                 int shared_bytes = 0) {
  const int outputs_per_block = threads / kWarp / settings.warps_per_output;
  const unsigned blocks =
      lesser(ceil_div(p.groups * p.rows * p.columns, outputs_per_block), most_blocks);
  return {"reduce kernel", blocks, threads, shared_bytes};
}

}  // namespace

void reduce(const Stage& p, const Multiplier& multiplier, const ReduceSettings& settings) {
  const Spec& spec = multiplier.spec;
  const ReduceGrid grid = grid_of(p, spec.code_bytes(p.epilogue.dtype), settings);
  const Launch config = config_of(p, settings, kReduceThreads<false>, 1 << 20);
  const auto instantiate = [](auto functor) { return reduce_kernel<decltype(functor)>; };
  const auto run = [&](auto functor) { launch(config, instantiate(functor), p, grid, functor); };
  if (spec.is_function()) {
    return launch_functor(config, p, grid, multiplier, CompiledKernel::Reduce, instantiate);
  }
  if (spec.is_float()) return visit_exact_product(p.epilogue.dtype, run);
  run(ByteTable<int32_t, int64_t>{multiplier.table().products[kX][0]});
}

void reduce_plane(const Stage& p, const uint16_t* plane, const ReduceSettings& settings,
                  const Device& device) {
  using Plane = ByteTable<uint16_t, int64_t>;
  launch(config_of(p, settings, kReduceThreads<true>, device.processors, Plane::kTableBytes),
         reduce_kernel<Plane, true>, p, grid_of(p, 1, settings), Plane{plane});
}

}  // namespace approx::cuda
