#include "core/plan.h"

#include <algorithm>
#include <stdexcept>

namespace approx {

std::string Plan::describe() const {
  std::string text = kKernelNames[static_cast<int>(kernel)];
  if (isa != Isa::Portable) text += std::string(" ") + kIsaNames[static_cast<int>(isa)];
  if (wgmma) text += " wgmma";
  if (swapped) text += " swapped";
  if (residual) text += " residual";
  if (shared_table) text += " shared_table";
  if (tile != 0) text += " tile=" + std::to_string(tile);
  if (splits > 1) text += " splits=" + std::to_string(splits);
  if (rounds > 1) text += " rounds=" + std::to_string(rounds);
  return text;
}

bool needs_int64_sums(const Spec& spec, int64_t depth, bool has_zero_points) {
  if (spec.is_float()) return false;
  // The zero-point terms of one product never pass the largest exact product of unsigned codes.
  const int64_t zero_terms = has_zero_points ? int64_t{1} << (spec.x.bits + spec.w.bits) : 0;
  return spec.largest + zero_terms > INT32_MAX / std::max<int64_t>(depth, 1);
}

std::vector<Plan> rank_plans(const Shape& shape, const Spec& spec, const Device& device,
                             Kernel kernel) {
  auto plans = spec.is_function() ? function_plans(shape, spec, device)
               : device.is_cuda   ? cuda_plans(shape, spec, device)
                                  : cpu_plans(shape, spec, device);
  if (kernel != Kernel::Auto) {
    std::erase_if(plans, [&](const Plan& plan) { return plan.kernel != kernel; });
  }
  if (plans.empty()) {
    throw std::invalid_argument(std::string("the ") + kKernelNames[static_cast<int>(kernel)] +
                                " kernel cannot run this multiplier; leave `kernel` out, or take "
                                "one from approx_linear.kernels(multiplier, device)");
  }
  std::ranges::stable_sort(plans, {}, &Plan::seconds);
  return plans;
}

}  // namespace approx
