// Kernel choice: a function of plain data, so it is tested without a GPU.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/shape.h"
#include "cpu/settings.h"
#include "cuda/settings.h"
#include "multiplier/spec.h"

namespace approx {

// One way to run a GEMM: a kernel with its settings, and what its caller has to prepare.
struct Plan {
  std::variant<cpu::Settings, cuda::Settings> settings;
  int alignment = 1;             // channels are padded to a multiple of this
  int x_block = 0, w_block = 0;  // the Codes::block wanted; 0 for channels last
  int64_t scratch_bytes = 0;     // beside the codes
  double seconds = 0;            // a rough prediction
  bool merges_groups = false;    // the codes of x lie as one group, whose channels are the groups
  bool applies_tail = false;     // itself, so that a fused layer needs no further pass

  Kernel kernel() const;
  std::string describe() const;
};

// Every way to run a GEMM. Which kernels appear does not depend on the shape. The first two serve
// 8-bit tables and exact floats, and the third every Spec that is_function(), on both devices.
std::vector<Plan> cpu_plans(const Shape& shape, const Spec& spec, const Device& device);
std::vector<Plan> cuda_plans(const Shape& shape, const Spec& spec, const Device& device);
std::vector<Plan> function_plans(const Shape& shape, const Spec& spec, const Device& device);

// The CPU's part of function_plans that runs a Spec's limbs.
std::vector<Plan> cpu_limb_plans(const Shape& shape, const Spec& spec, const Device& device);

// The only ways to run a Shape whose accumulator is not exact.
std::vector<Plan> ordered_plans(const Shape& shape, const Spec& spec, const Device& device);

// The dense form of the factored kernel, for any multiplier that has terms on this GPU.
std::optional<Plan> dense_plan(const Shape& shape, const Spec& spec, const Device& device);

// Those of them that use `kernel`, or all for Kernel::Auto, the fastest first. Throws if none does.
std::vector<Plan> rank_plans(const Shape& shape, const Spec& spec, const Device& device,
                             Kernel kernel);

}  // namespace approx
