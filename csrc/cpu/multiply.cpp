#include <stdexcept>
#include <utility>

#include "cpu/compiled.h"
#include "cpu/functions.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace approx::cpu {

// Sums are made where they are used, tile by tile, so the CPU kernels ask for no scratch memory.
void multiply(const Problem& problem, const Multiplier& multiplier, const Plan& plan,
              void* /*scratch*/) {
  const Spec& spec = multiplier.spec;
  const Epilogue& epilogue = problem.epilogue;
  const int code_bytes = spec.is_function() ? spec.function_code_bytes()
                         : spec.is_float()  ? size_of(epilogue.dtype)
                                            : 1;

  const auto operand = [&](int role, const Codes& codes, const Window& window, OperandParams side,
                           int count) {
    side.count = count;
    return Operand{
        .role = role,
        .codes = static_cast<const uint8_t*>(codes.data),
        .group_bytes = codes.group_stride * code_bytes,
        .pixel_bytes = int64_t{codes.block} * code_bytes,
        .channels = problem.channels,
        .code_bytes = code_bytes,
        .window = window,
        .side = side,
        .needs_code_sums = (role == kX ? epilogue.columns : epilogue.rows).has_zero_point,
        .offsets = nullptr};
  };
  const double outputs = static_cast<double>(problem.groups) * problem.rows * problem.columns;
  const double cycles_per_product = plan.kernel == Kernel::Factored ? 0.1 : 0.5;
  const double cycles = outputs * (1 + cycles_per_product * static_cast<double>(problem.depth()));
  Gemm gemm{.groups = problem.groups,
            .rows = operand(kX, problem.x, problem.window, epilogue.rows, problem.rows),
            .columns = operand(kW, problem.w, Window::consecutive(problem.window.taps),
                               epilogue.columns, problem.columns),
            .epilogue = epilogue,
            .multiplier = multiplier,
            .routines = routines_for(plan.isa),
            .has_int64_sums = needs_int64_sums(spec, problem.depth(), epilogue.has_zero_points()),
            .threads = threads_for(cycles)};
  if (plan.swapped || plan.kernel == Kernel::Direct) std::swap(gemm.rows, gemm.columns);
  if (spec.is_compiled()) return multiply_compiled(gemm, plan);
  if (spec.is_function()) return multiply_function(gemm, plan);

  switch (plan.kernel) {
    case Kernel::Reduce:
      return reduce(gemm);
    case Kernel::Direct:
      return direct(gemm);
    case Kernel::Panel:
      return panel(gemm);
    case Kernel::Factored:
      return factored(gemm);
    case Kernel::Tiled:
    case Kernel::Auto:
      throw std::invalid_argument("a plan must name its kernel; take one from cpu_plans");
  }
}

}  // namespace approx::cpu
