// The layout of the GPU kernels' scratch memory, which the planner sizes and multiply() fills.
#pragma once

#include "core/shape.h"
#include "cuda/settings.h"
#include "multiplier/spec.h"

namespace approx::cuda {

// The steps of kFactoredStep codes in which the factored kernel covers K.
int64_t factored_steps(const Shape& shape);

// The bytes of one step of one column, once its codes are expanded into their terms.
int64_t expanded_step_bytes(const FactorSpec& factors);

// Of all the weights, expanded for Shape::expanded_tile.
int64_t expanded_weight_bytes(const Shape& shape, const Spec& spec);

// Whether a fused layer's weights come as this kernel would expand them.
inline bool comes_expanded(const Shape& shape, const FactoredSettings& settings) {
  return !settings.swapped && settings.rounds == 1 && settings.tile_columns == shape.expanded_tile;
}

// Several blocks or launches that share an output (split-K) add their partial sums in memory. That
// is the output itself if it takes raw int32 sums, and otherwise a buffer that a last kernel reads.
class Scratch {
 public:
  Scratch(const Shape& shape, const Spec& spec, const ReduceSettings& settings);
  Scratch(const Shape& /*shape*/, const Spec& /*spec*/, const DirectSettings& /*settings*/) {}
  Scratch(const Shape& shape, const Spec& spec, const FactoredSettings& settings);
  Scratch(const Shape& shape, const Spec& spec, const DenseSettings& settings);
  Scratch(const Shape& shape, const Spec& spec, const PanelSettings& settings);
  Scratch(const Shape& shape, const Spec& spec, const ResidualSettings& settings);

  FactorSpec factors;  // whose offsets the RowSums include
  bool row_sums = false, column_sums = false, accumulates = false, has_partial = false;
  // Offsets in bytes.
  int64_t row_sums_at = 0, column_sums_at = 0, partial_at = 0, expanded_at = 0, repacked_at = 0;
  int64_t expanded_rows_at = 0, flag_at = 0;
  int64_t bytes = 0;

 private:
  int64_t allocate(const Shape& shape, int64_t group_bytes);
  void allocate_sums(const Shape& shape, bool shares_outputs);
  void allocate_expanded(const Shape& shape, const FactoredSettings& settings);
};

}  // namespace approx::cuda
