// The kernels of the built-in multipliers and the tables that have more than 8 bits.
#include "cuda/function_kernels.cuh"
#include "cuda/functions.h"
#include "multiplier/visit.h"

namespace approx::cuda {

void multiply_integers(const Problem& problem, const Multiplier& multiplier, const Plan& plan,
                       void* scratch) {
  visit_integer_functor(multiplier, [&](auto functor) {
    using Functor = decltype(functor);
    auto kernel = function_reduce_kernel<Functor>;
    if (plan.kernel == Kernel::Direct) kernel = function_direct_kernel<Functor>;
    if (plan.kernel == Kernel::Tiled) kernel = function_tiled_kernel<Functor, 64>;
    run_function(problem, plan, scratch, reinterpret_cast<const void*>(kernel), &functor);
  });
}

}  // namespace approx::cuda
