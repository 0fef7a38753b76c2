// The kernels that NVRTC has compiled around a user's C function.
#pragma once

#include <string>
#include <vector>

#include "core/accumulator.h"
#include "multiplier/spec.h"

namespace approx::cuda {

// Only a function on floats has Tiled128.
enum class CompiledKernel : uint8_t { WarmUp, Reduce, Direct, Tiled64, Tiled128 };

// Loads a cubin or PTX for the current device, and queues its warm-up kernel. `names` are those of
// the kernels, in the order of CompiledKernel.
void load_compiled(const Spec& spec, const std::string& image,
                   const std::vector<std::string>& names);

// The kernel on the current device, in a form that cudaLaunchKernel takes.
const void* find_compiled(const Spec& spec, CompiledKernel kernel);

// The same for the ordered kernels of a multiplier and an adder, of which one at least is compiled.
// `names` are those of the warm-up kernel, the direct kernel and the general one.
void load_ordered(const Spec& spec, const AccumulatorSpec& accumulator, const std::string& image,
                  const std::vector<std::string>& names);
const void* find_ordered(const Spec& spec, const AccumulatorSpec& accumulator, bool is_direct);

}  // namespace approx::cuda
