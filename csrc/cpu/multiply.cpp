#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace approx::cpu {
namespace {

void run(const Gemm& gemm, const ReduceSettings& s) { reduce(gemm, s); }
void run(const Gemm& gemm, const DirectSettings& /*settings*/) { direct(gemm.swapped()); }
void run(const Gemm& gemm, const TiledSettings& s) { tiled(gemm.swapped(s.swapped), s); }
void run(const Gemm& gemm, const FactoredSettings& s) { factored(gemm.swapped(s.swapped)); }
void run(const Gemm& gemm, const PanelSettings& s) { panel(gemm.swapped(s.swapped)); }

}  // namespace

void multiply(const Problem& problem, const Multiplier& multiplier, const Settings& settings) {
  const Spec& spec = multiplier.spec;
  const Epilogue& epilogue = problem.epilogue;
  const int code_bytes = spec.code_bytes(epilogue.dtype);
  const Isa isa = std::visit([](const auto& own) { return own.isa; }, settings);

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
  const double cycles_per_product = std::holds_alternative<FactoredSettings>(settings) ? 0.1 : 0.5;
  const double cycles = outputs * (1 + cycles_per_product * static_cast<double>(problem.depth()));
  const Gemm gemm{
      .groups = problem.groups,
      .rows = operand(kX, problem.x, problem.window, epilogue.rows, problem.rows),
      .columns = operand(kW, problem.w, Window::consecutive(problem.window.taps), epilogue.columns,
                         problem.columns),
      .epilogue = epilogue,
      .multiplier = multiplier,
      .routines = routines_for(isa),
      .has_int64_sums = needs_int64_sums(spec, problem.depth(), epilogue.has_zero_points()),
      .threads = threads_for(cycles)};
  std::visit(
      [&]<class Own>(const Own& own) {
        if constexpr (Own::kKernel == Kernel::Ordered) {
          ordered(gemm.swapped(own.swapped), problem, own);
        } else {
          run(gemm, own);
        }
      },
      settings);
}

}  // namespace approx::cpu
