// Lists the ways to run a product on a GPU, and the scratch memory of each.
#include "core/plan_cuda.h"

#include <algorithm>
#include <utility>

namespace approx {
namespace cuda {
namespace {

// The bytes of one step of one expanded column.
int64_t step_bytes(const FactorSpec& factors) {
  return int64_t{kFactoredStep} * Passes(factors.terms).terms();
}

class Planner {
 public:
  Planner(const Shape& shape, const Spec& spec, const Device& device)
      : shape_(shape), spec_(spec), device_(device) {
    plans_.reserve(64);
  }

  std::vector<Plan> plans() && {
    add_reduce(false);
    if (spec_.is_float()) return std::move(plans_);
    if (device_.shared_bytes >= table_bytes(2) + 1024) add_reduce(true);
    add({.kernel = Kernel::Direct, .x_block = 1});
    for (const bool swapped : {false, true}) {
      if (swapped && !shape_.can_swap) break;
      if (spec_.table.factors.exists()) add_factored(swapped);
      add_panel(swapped, false);
      if (spec_.table.residual_factors.exists() && rounds_for(spec_.table.residual_factors) == 1 &&
          least_factored_splits(spec_.table.residual_factors, 1) == 1) {
        add_panel(swapped, true);
      }
    }
    return std::move(plans_);
  }

 private:
  int64_t rows(const Plan& plan) const { return plan.swapped ? shape_.columns : shape_.rows; }
  int64_t columns(const Plan& plan) const { return plan.swapped ? shape_.rows : shape_.columns; }
  int64_t outputs() const { return shape_.groups * shape_.rows * shape_.columns; }

  void add(Plan plan) {
    plan.scratch_bytes = Scratch(shape_, spec_, plan).bytes;
    plan.seconds = predict_seconds(shape_, spec_, device_, plan);
    plans_.push_back(plan);
  }

  // Adds the plan with each split count worth trying: from the least allowed, up to a few waves.
  void add_splits(Plan plan, int64_t least, int64_t steps, int64_t tiles) {
    plan.splits = 0;
    for (const int64_t factor : {1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128}) {
      const auto splits = static_cast<int>(ceil_div(steps, ceil_div(steps, least * factor)));
      if (factor > 1 && tiles * splits > 4 * int64_t{device_.processors}) break;
      if (std::exchange(plan.splits, splits) != splits) add(plan);
    }
  }

  void add_reduce(bool shared_table) {
    Plan plan{.kernel = Kernel::Reduce, .alignment = 16 / shape_.code_bytes};
    plan.shared_table = shared_table;
    const int64_t vectors = shape_.taps * ceil_div(shape_.channels, plan.alignment);
    // More warps share an output while each lane keeps four vectors and the GPU has room for them.
    const int64_t room = int64_t{device_.processors} * (shared_table ? 32 : 256);
    plan.tile = 1;
    while (plan.tile < 8 && vectors >= int64_t{256} * plan.tile &&
           outputs() * plan.tile * 2 <= room) {
      plan.tile *= 2;
    }
    add(plan);
  }

  int rounds_for(const FactorSpec& factors) const {
    const int64_t steps = device_.scratch_bytes / 2 / (step_bytes(factors) * 128);
    return static_cast<int>(ceil_div(factored_steps(shape_), std::max<int64_t>(steps, 1)));
  }

  // A part of a wide sum must still fit the 32 bits of a tensor core.
  int64_t least_factored_splits(const FactorSpec& factors, int rounds) const {
    const int64_t most_steps = INT32_MAX / (step_bytes(factors) * 128 * 128);
    return shape_.has_int64_sums ? ceil_div(ceil_div(factored_steps(shape_), rounds), most_steps)
                                 : 1;
  }

  void add_factored(bool swapped) {
    Plan plan{.kernel = Kernel::Factored, .alignment = 16, .swapped = swapped};
    plan.wgmma = device_.capability == 90;
    plan.rounds = rounds_for(spec_.table.factors);
    const int64_t least = least_factored_splits(spec_.table.factors, plan.rounds);
    for (const int tile : {128, 64}) {
      plan.tile = tile;
      add_splits(
          plan, least, ceil_div(factored_steps(shape_), plan.rounds),
          shape_.groups * ceil_div(rows(plan), kFactoredRows) * ceil_div(columns(plan), tile));
    }
  }

  void add_panel(bool swapped, bool residual) {
    const int entry_bytes = residual ? 1 : 2, width = panel_columns(entry_bytes);
    Plan plan{
        .kernel = Kernel::Panel, .alignment = residual ? 16 : kPanelChunk, .swapped = swapped};
    plan.residual = residual;
    plan.wgmma = residual && device_.capability == 90;
    plan.shared_table = device_.shared_bytes >= panel_bytes(entry_bytes) + table_bytes(entry_bytes);
    if (!residual) (swapped ? plan.w_block : plan.x_block) = kPanelChunk;

    const int64_t chunks = shape_.taps * ceil_div(shape_.channels, kPanelChunk);
    const int64_t least =
        shape_.has_int64_sums ? ceil_div(chunks, INT32_MAX / UINT16_MAX / kPanelChunk) : 1;
    const int64_t fewest = ceil_div(rows(plan), panel_rows(entry_bytes));
    // More and shorter tiles cost more panels, but may fill the last wave.
    for (const int64_t wanted : {fewest, fewest + 1, 2 * fewest + 2}) {
      const int previous = plan.tile;
      plan.tile = static_cast<int>(round_up(ceil_div(rows(plan), wanted), 32));
      if (plan.tile == previous) break;
      const int64_t tiles =
          shape_.groups * ceil_div(rows(plan), plan.tile) * ceil_div(columns(plan), width);
      add_splits(plan, least, chunks, tiles);
    }
  }

  const Shape& shape_;
  const Spec& spec_;
  const Device& device_;
  std::vector<Plan> plans_;
};

}  // namespace

int64_t factored_steps(const Shape& shape) {
  return ceil_div(shape.taps * round_up(shape.channels, 16), kFactoredStep);
}

const FactorSpec* factors_of(const Plan& plan, const Spec& spec) {
  if (plan.residual) return &spec.table.residual_factors;
  return plan.kernel == Kernel::Factored ? &spec.table.factors : nullptr;
}

int residual_tile(const Shape& shape, const Plan& plan) {
  return (plan.swapped ? shape.rows : shape.columns) > 512 ? 128 : 64;
}

Scratch::Scratch(const Shape& shape, const Spec& spec, const Plan& plan) {
  const FactorSpec* factors = factors_of(plan, spec);
  const bool sums_own_codes = plan.kernel == Kernel::Direct;
  row_sums = (shape.w_has_zero_point && !sums_own_codes) || (factors && factors->has_x_offset);
  column_sums = (shape.x_has_zero_point && !sums_own_codes) || (factors && factors->has_w_offset);

  const bool is_tiled = plan.kernel == Kernel::Panel || plan.kernel == Kernel::Factored;
  const bool reads_planes = plan.kernel == Kernel::Panel || plan.shared_table;
  accumulates = plan.splits > 1 || plan.rounds > 1 || plan.residual ||
                (reads_planes && spec.table.planes > 1) || (is_tiled && shape.has_int64_sums);

  bytes = 0;
  const auto take = [&](bool needed, int64_t size) {
    return std::exchange(bytes, bytes + (needed ? round_up(size * shape.groups, 256) : 0));
  };
  row_sums_at = take(row_sums, shape.rows * int64_t{sizeof(RowSums)});
  column_sums_at = take(column_sums, shape.columns * int64_t{sizeof(RowSums)});
  partial_at = take(accumulates && (shape.is_scaled || shape.has_int64_sums),
                    shape.rows * shape.columns * (shape.has_int64_sums ? 8 : 4));
  expanded_at = bytes;
  if (factors) {
    const int64_t lines = round_up(plan.swapped ? shape.rows : shape.columns,
                                   plan.residual ? residual_tile(shape, plan) : plan.tile);
    take(true, lines * ceil_div(factored_steps(shape), plan.rounds) * step_bytes(*factors));
  }
  blocks_at = take(plan.residual,
                   (plan.swapped ? shape.columns : shape.pixels) * round_up(shape.channels, 16));
}

}  // namespace cuda

std::vector<Plan> cuda_plans(const Shape& shape, const Spec& spec, const Device& device) {
  return cuda::Planner(shape, spec, device).plans();
}

}  // namespace approx
