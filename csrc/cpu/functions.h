// The reduce and tiled kernels for multipliers that have no 8-bit table.
#pragma once

#include "cpu/function_loops.h"
#include "cpu/gemm.h"

namespace approx::cpu {

// `loop` is the one that the plan names: reduce_loop, or tiled_loop for plan.swapped.
void run_function(const Gemm& gemm, const Plan& plan, FunctionLoop loop, const void* functor);

// Runs the product's multiplier, whose Spec is_function().
void multiply_function(const Gemm& gemm, const Plan& plan);

}  // namespace approx::cpu
