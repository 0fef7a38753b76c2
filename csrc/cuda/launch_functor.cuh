// Launches a kernel that is a template over the multiplier's functor.
#pragma once

#include "cuda/compiled.h"
#include "cuda/launch.cuh"
#include "cuda/stage.h"
#include "multiplier/visit.h"

namespace approx::cuda {

// For a multiplier whose Spec is_function(). The kernel takes (Stage, Grid, Functor). For a
// built-in functor it is instantiate(functor), and for a C model it is the one that NVRTC compiled.
template <class Grid, class Instantiate>
void launch_functor(const Launch& config, Stage stage, Grid grid, const Multiplier& multiplier,
                    CompiledKernel compiled, const Instantiate& instantiate) {
  const auto run = [&](const void* kernel, auto functor) {
    void* arguments[] = {&stage, &grid, &functor};
    launch_erased(config, kernel, arguments);
  };
  const Spec& spec = multiplier.spec;
  if (spec.is_compiled()) {
    // A C model's functor adds no members to its base.
    const void* kernel = find_compiled(spec, compiled);
    if (spec.is_float()) return run(kernel, FloatOperands{});
    return run(kernel, IntegerOperands(spec.x, spec.w));
  }
  visit_function(multiplier,
                 [&](auto functor) { launch(config, instantiate(functor), stage, grid, functor); });
}

}  // namespace approx::cuda
