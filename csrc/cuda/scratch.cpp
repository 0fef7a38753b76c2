// Plain C++, so that a build without CUDA can plan for a GPU too.
#include "cuda/scratch.h"

#include <utility>

#include "core/epilogue.h"
#include "cuda/dense_runs.h"

namespace approx::cuda {

int64_t factored_steps(const Shape& shape) {
  return ceil_div(shape.taps * round_up(shape.channels, kVectorBytes), kFactoredStep);
}

int64_t expanded_step_bytes(const FactorSpec& factors) {
  return int64_t{kFactoredStep} * Passes(factors.terms).terms();
}

int64_t expanded_weight_bytes(const Shape& shape, const Spec& spec) {
  return shape.groups * round_up(shape.columns, shape.expanded_tile) * factored_steps(shape) *
         expanded_step_bytes(spec.table.factors);
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const ReduceSettings& settings) {
  allocate_sums(shape, settings.shared_table && spec.table.planes > 1);
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const FactoredSettings& settings)
    : factors(spec.table.factors) {
  allocate_sums(shape, settings.splits > 1 || settings.rounds > 1 || shape.has_int64_sums);
  if (!comes_expanded(shape, settings)) allocate_expanded(shape, settings);
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const DenseSettings& settings)
    : factors(spec.is_function() ? FactorSpec{0, spec.limbs.has_x_offset, spec.limbs.has_w_offset}
                                 : spec.table.factors) {
  allocate_sums(shape, false);
  const int64_t rows = round_up(shape.rows, kDenseTile);
  const int64_t columns = round_up(shape.columns, kDenseTile);
  const int64_t line_bytes = int64_t{settings.steps_per_round} * kDenseStepBytes;
  expanded_rows_at = allocate(shape, rows * line_bytes);
  expanded_at = allocate(shape, columns * line_bytes);
  if (settings.rounds > 1) {
    partial_at = allocate(shape, rows * columns * dense_sum_bytes(shape, spec));
  }
  if (spec.is_float()) flag_at = allocate(shape, sizeof(int));
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const PanelSettings& settings) {
  allocate_sums(shape, settings.splits > 1 || spec.table.planes > 1 || shape.has_int64_sums);
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const ResidualSettings& settings)
    : factors(spec.table.residual_factors) {
  allocate_sums(shape, true);
  allocate_expanded(shape, settings.factored);
  const int64_t pixels = settings.panel.swapped ? shape.columns : shape.pixels;
  repacked_at = allocate(shape, pixels * round_up(shape.channels, kVectorBytes));
}

int64_t Scratch::allocate(const Shape& shape, int64_t group_bytes) {
  return std::exchange(bytes, bytes + round_up(group_bytes * shape.groups, 256));
}

void Scratch::allocate_sums(const Shape& shape, bool shares_outputs) {
  row_sums = shape.w_has_zero_point || factors.has_x_offset;
  column_sums = shape.x_has_zero_point || factors.has_w_offset;
  accumulates = shares_outputs;
  has_partial = accumulates && (shape.is_scaled || shape.has_int64_sums || shape.is_narrowed);
  if (row_sums) row_sums_at = allocate(shape, shape.rows * int64_t{sizeof(RowSums)});
  if (column_sums) column_sums_at = allocate(shape, shape.columns * int64_t{sizeof(RowSums)});
  if (has_partial) {
    partial_at = allocate(shape, shape.rows * shape.columns * (shape.has_int64_sums ? 8 : 4));
  }
}

void Scratch::allocate_expanded(const Shape& shape, const FactoredSettings& settings) {
  const int64_t columns = round_up(shape.kernel_columns(settings.swapped), settings.tile_columns);
  const int64_t steps = ceil_div(factored_steps(shape), settings.rounds);
  expanded_at = allocate(shape, columns * steps * expanded_step_bytes(factors));
}

}  // namespace approx::cuda
