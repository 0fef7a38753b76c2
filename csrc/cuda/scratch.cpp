// Plain C++, so that a build without CUDA can plan for a GPU too.
#include "cuda/scratch.h"

#include <utility>

#include "core/epilogue.h"

namespace approx::cuda {

int64_t factored_steps(const Shape& shape) {
  return ceil_div(shape.taps * round_up(shape.channels, kVectorBytes), kFactoredStep);
}

int64_t expanded_step_bytes(const FactorSpec& factors) {
  return int64_t{kFactoredStep} * Passes(factors.terms).terms();
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const ReduceSettings& settings) {
  allocate_sums(shape, settings.shared_table && spec.table.planes > 1);
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const FactoredSettings& settings)
    : factors(spec.table.factors) {
  allocate_sums(shape, settings.splits > 1 || settings.rounds > 1 || shape.has_int64_sums);
  allocate_expanded(shape, settings);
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
