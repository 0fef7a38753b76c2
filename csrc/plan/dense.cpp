// The plan and the predicted time of the factored kernel's dense form.
#include <algorithm>

#include "cuda/dense_runs.h"
#include "cuda/scratch.h"
#include "plan/plan.h"

namespace approx {
namespace {

// In clocks of one multiprocessor, as in cuda_cost.cpp.
constexpr double kClockHz = 1.7e9, kLaunch = 7230;
constexpr double kStep = 1050, kTile = 9500;  // of 128 x 256 outputs
constexpr double kMmaFactor = 2;
constexpr double kExpandedByte = 0.11, kPartialByte = 0.06, kSummedCode = 0.16;

double real(int64_t count) { return static_cast<double>(count); }

// The expanded operands get what the codes and the partial sums leave of the scratch memory. If
// that is little, the GEMM runs in slices.
int steps_per_round(const Shape& shape, const Spec& spec, const Device& device, int64_t lines,
                    int64_t outputs, int64_t longest_run) {
  constexpr int64_t kLeastSteps = 16, kMostSteps = INT32_MAX / (cuda::kDenseStepBytes * 128 * 128);
  const int64_t per_term = cuda::dense_steps_per_term(shape, spec);
  const int64_t others = outputs * cuda::dense_sum_bytes(shape, spec) +
                         lines * (shape.depth() * shape.code_bytes + 64);
  const int64_t room = std::max(device.scratch_bytes - others, device.scratch_bytes / 4);
  const int64_t most = std::clamp(room / (lines * cuda::kDenseStepBytes), kLeastSteps, kMostSteps);
  // Rounds of equal length, and of whole terms where those fit.
  const int64_t unit = most >= per_term ? per_term : 1, units = longest_run * per_term / unit;
  return static_cast<int>(ceil_div(units, ceil_div(units, most / unit)) * unit);
}

}  // namespace

std::optional<Plan> dense_plan(const Shape& shape, const Spec& spec, const Device& device) {
  if (!device.is_cuda || device.capability < 80 || !shape.accumulator.is_exact())
    return std::nullopt;
  const auto runs = cuda::dense_runs(spec);
  if (runs.empty()) return std::nullopt;

  const int64_t rows = round_up(shape.rows, cuda::kDenseTile),
                columns = round_up(shape.columns, cuda::kDenseTile);
  const int64_t lines = shape.groups * (rows + columns), outputs = shape.groups * rows * columns;
  const int longest = std::ranges::max(runs, {}, &LimbSpec::Run::terms).terms;
  cuda::DenseSettings settings{device.capability == 90,
                               steps_per_round(shape, spec, device, lines, outputs, longest), 0};
  int64_t steps = 0;
  for (const LimbSpec::Run& run : runs) {
    const int64_t own = run.terms * cuda::dense_steps_per_term(shape, spec);
    settings.rounds += static_cast<int>(ceil_div(own, settings.steps_per_round));
    steps += own;
  }

  const cuda::Scratch scratch(shape, spec, settings);
  const double waves =
      real(ceil_div(outputs / (cuda::kDenseLines * cuda::kDenseTile), device.processors));
  const int64_t summed =
      (scratch.row_sums ? shape.rows : 0) + (scratch.column_sums ? shape.columns : 0);
  const double memory =
      real(lines * cuda::kDenseStepBytes) * real(steps) * kExpandedByte +
      real(outputs * cuda::dense_sum_bytes(shape, spec)) * (settings.rounds - 1) * kPartialByte +
      real(shape.groups * summed) * real(shape.depth()) * kSummedCode;
  const double clocks =
      waves * (real(steps) * kStep * (settings.wgmma ? 1 : kMmaFactor) + settings.rounds * kTile) +
      memory / device.processors + kLaunch * (2 * settings.rounds + (summed > 0 ? 1 : 0));
  return Plan{.settings = cuda::Settings(settings),
              .alignment = cuda::dense_unit(spec),
              .scratch_bytes = scratch.bytes,
              .seconds = clocks / kClockHz,
              .applies_tail = shape.has_tail && shape.columns % 4 == 0 && !spec.is_float()};
}

}  // namespace approx
