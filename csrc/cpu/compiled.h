// Runs a user's C function from the shared library that approx_linear/toolchain/loops.c makes of
// it. The innermost loops are in that library, where the C compiler can vectorise the function.
#pragma once

#include <string>

#include "cpu/gemm.h"

namespace approx::cpu {

void load_compiled(const Spec& spec, const std::string& library);

// products[i] = function(x[i], w[i]), from int32_t to int64_t or from float to float.
void call_compiled(const Spec& spec, const void* x, const void* w, int64_t count, void* products);

// The same as a pointer, for a loop that calls it often.
using Pairs = void (*)(const void* x, const void* w, int64_t count, void* products);
Pairs compiled_pairs(int64_t number);

// The kernels of gemm.h, for a multiplier whose Spec is_compiled().
void reduce_compiled(const Gemm& gemm);
void tiled_compiled(const Gemm& gemm, const TiledSettings& settings);

}  // namespace approx::cpu
