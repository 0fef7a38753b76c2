#include "plan/plan.h"

#include <algorithm>
#include <stdexcept>

namespace approx {

namespace {

std::string flag(const char* name, bool is_set) { return is_set ? std::string(" ") + name : ""; }

std::string number(const char* name, int value) {
  return std::string(" ") + name + "=" + std::to_string(value);
}

std::string unless_one(const char* name, int value) { return value > 1 ? number(name, value) : ""; }

// A CPU kernel has an instruction set, and some can swap their operands.
std::string words(const auto& s) {
  std::string text = flag(kIsaNames[static_cast<int>(s.isa)], s.isa != Isa::Portable);
  if constexpr (requires { s.swapped; }) text += flag("swapped", s.swapped);
  if constexpr (requires { s.has_panel; }) text += flag("panel", s.has_panel);
  return text;
}

std::string words(const cuda::OrderedSettings& s) {
  constexpr const char* kPaths[] = {"direct",       "general",      "terms",
                                    "shared_plane", "global_plane", "floats"};
  return flag(kPaths[static_cast<int>(s.path)], true);
}

std::string words(const cuda::ReduceSettings& s) {
  return flag("shared_table", s.shared_table) + number("warps_per_output", s.warps_per_output);
}

std::string words(const cuda::DirectSettings& s) { return flag("depthwise", s.depthwise); }

std::string words(const cuda::TiledSettings& s) { return number("tile_size", s.tile_size); }

std::string words(const cuda::FactoredSettings& s) {
  return flag("wgmma", s.wgmma) + flag("swapped", s.swapped) +
         number("tile_columns", s.tile_columns) + unless_one("splits", s.splits) +
         unless_one("rounds", s.rounds);
}

std::string words(const cuda::DenseSettings& s) {
  return " dense" + flag("wgmma", s.wgmma) + unless_one("rounds", s.rounds);
}

std::string words(const cuda::PanelSettings& s) {
  return flag("swapped", s.swapped) + flag("shared_table", s.shared_table) +
         number("tile_rows", s.tile_rows) + unless_one("splits", s.splits);
}

std::string words(const cuda::ResidualSettings& s) {
  return " residual" + flag("wgmma", s.factored.wgmma) + words(s.panel);
}

auto visit_settings(const Plan& plan, const auto& visitor) {
  return std::visit([&](const auto& of_device) { return std::visit(visitor, of_device); },
                    plan.settings);
}

}  // namespace

Kernel Plan::kernel() const {
  return visit_settings(*this, []<class Settings>(const Settings&) { return Settings::kKernel; });
}

std::string Plan::describe() const {
  return kKernelNames[static_cast<int>(kernel())] +
         visit_settings(*this, [](const auto& own) { return words(own); });
}

std::vector<Plan> rank_plans(const Shape& shape, const Spec& spec, const Device& device,
                             Kernel kernel) {
  auto plans = !shape.accumulator.is_exact() ? ordered_plans(shape, spec, device)
               : spec.is_function()          ? function_plans(shape, spec, device)
               : device.is_cuda              ? cuda_plans(shape, spec, device)
                                             : cpu_plans(shape, spec, device);
  if (const auto dense = dense_plan(shape, spec, device)) plans.push_back(*dense);
  if (shape.has_tail && device.is_cuda) {
    // A pass of its own launches once more, and writes and reads each output as a float.
    const double pass =
        3e-6 + 4e-12 * static_cast<double>(shape.groups * shape.rows * shape.columns);
    for (Plan& plan : plans) plan.seconds += plan.applies_tail ? 0 : pass;
  }
  if (kernel != Kernel::Auto) {
    std::erase_if(plans, [&](const Plan& plan) { return plan.kernel() != kernel; });
  }
  if (plans.empty()) {
    throw std::invalid_argument(std::string("the ") + kKernelNames[static_cast<int>(kernel)] +
                                " kernel cannot run this multiplier" +
                                (shape.accumulator.is_exact() ? "" : " with this accumulator") +
                                "; leave `kernel` out, or take "
                                "one from approx_linear.kernels(multiplier, device)");
  }
  std::ranges::stable_sort(plans, {}, &Plan::seconds);
  return plans;
}

}  // namespace approx
