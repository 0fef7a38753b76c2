// The kernels of the built-in floating-point multipliers.
#include "cuda/function_kernels.cuh"
#include "cuda/functions.h"
#include "multiplier/visit.h"

namespace approx::cuda {

void multiply_floats(const Problem& problem, const Multiplier& multiplier, const Plan& plan) {
  visit_float_functor(multiplier, [&](auto functor) {
    using Functor = decltype(functor);
    auto kernel = function_reduce_kernel<Functor>;
    if (plan.kernel == Kernel::Direct) kernel = function_direct_kernel<Functor>;
    if (plan.kernel == Kernel::Tiled) kernel = function_tiled_kernel<Functor, 64>;
    if (plan.tile == 128) kernel = function_tiled_kernel<Functor, 128>;
    run_function(problem, plan, nullptr, reinterpret_cast<const void*>(kernel), &functor);
  });
}

}  // namespace approx::cuda
