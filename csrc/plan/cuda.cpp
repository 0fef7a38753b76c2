// Lists the ways to run a GEMM of an 8-bit table, or of exact floats, on a GPU.
#include <algorithm>
#include <utility>

#include "plan/cuda_cost.h"
#include "plan/plan.h"

namespace approx {
namespace cuda {
namespace {

class Planner {
 public:
  Planner(const Shape& shape, const Spec& spec, const Device& device)
      : shape_(shape), spec_(spec), device_(device), costs_(shape, spec, device) {
    plans_.reserve(64);
  }

  std::vector<Plan> plans() && {
    add_reduce(false);
    if (spec_.is_float()) return std::move(plans_);
    if (device_.shared_bytes >= table_bytes(2) + 1024) add_reduce(true);
    add(DirectSettings{}, 1).x_block = 1;
    add_depthwise();
    if (device_.capability < 80) return std::move(plans_);  // It has no asynchronous copies.
    for (const bool swapped : {false, true}) {
      if (swapped && !shape_.can_swap) break;
      if (spec_.table.factors.exists()) add_factored(swapped);
      add_panel(swapped);
      if (spec_.table.residual_factors.exists()) add_residual(swapped);
    }
    return std::move(plans_);
  }

 private:
  Plan& add(const auto& settings, int alignment) {
    return plans_.emplace_back(Plan{.settings = Settings(settings),
                                    .alignment = alignment,
                                    .scratch_bytes = Scratch(shape_, spec_, settings).bytes,
                                    .seconds = costs_.seconds(settings)});
  }

  // Calls visit(splits) with each split-K factor worth trying: from the least that is allowed, up
  // to a few waves of blocks.
  void for_each_split(int64_t least, int64_t steps, int64_t tiles, const auto& visit) const {
    int previous = 0;
    for (const int64_t factor : {1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128}) {
      const auto splits = static_cast<int>(ceil_div(steps, ceil_div(steps, least * factor)));
      if (factor > 1 && tiles * splits > 4 * int64_t{device_.processors}) break;
      if (std::exchange(previous, splits) != splits) visit(splits);
    }
  }

  int64_t tiles(bool swapped, int rows, int columns) const {
    return shape_.groups * ceil_div(shape_.kernel_rows(swapped), rows) *
           ceil_div(shape_.kernel_columns(swapped), columns);
  }

  bool has_wgmma() const { return device_.capability == 90; }

  void add_reduce(bool shared_table) {
    const int vector_codes = kVectorBytes / shape_.code_bytes;
    const int64_t vectors = shape_.taps * ceil_div(shape_.channels, vector_codes);
    const int64_t outputs = shape_.groups * shape_.rows * shape_.columns;
    // More warps share an output while each lane keeps four vectors and the GPU has room for them.
    const int64_t room = int64_t{device_.processors} * (shared_table ? 32 : 256);
    int warps = 1;
    while (warps < 8 && vectors >= int64_t{256} * warps && outputs * warps * 2 <= room) warps *= 2;
    add(ReduceSettings{warps, shared_table}, vector_codes);
  }

  void add_depthwise() {
    const FactorSpec& factors = spec_.table.factors;
    if (!shape_.has_tail || shape_.channels != 1 || shape_.columns != 1 ||
        shape_.taps > kDepthwiseTaps || shape_.has_int64_sums || shape_.is_narrowed ||
        !factors.exists() || factors.terms > 4) {
      return;
    }
    Plan& plan = add(DirectSettings{.depthwise = true}, 1);
    plan.merges_groups = plan.applies_tail = true;
  }

  // The expanded terms of one tile of columns may take half of the scratch memory.
  int rounds_for(const FactorSpec& factors) const {
    const int64_t steps = device_.scratch_bytes / 2 / (expanded_step_bytes(factors) * 128);
    return static_cast<int>(ceil_div(factored_steps(shape_), std::max<int64_t>(steps, 1)));
  }

  // Each part of a 64-bit sum must fit the tensor cores' int32 accumulators.
  int64_t least_factored_splits(const FactorSpec& factors, int rounds) const {
    const int64_t most_steps = INT32_MAX / (expanded_step_bytes(factors) * 128 * 128);
    return shape_.has_int64_sums ? ceil_div(ceil_div(factored_steps(shape_), rounds), most_steps)
                                 : 1;
  }

  void add_factored(bool swapped) {
    const int rounds = rounds_for(spec_.table.factors);
    const int64_t least = least_factored_splits(spec_.table.factors, rounds);
    const int64_t steps = ceil_div(factored_steps(shape_), rounds);
    for (const int columns : {128, 64}) {
      for_each_split(least, steps, tiles(swapped, kFactoredRows, columns), [&](int splits) {
        add(FactoredSettings{swapped, has_wgmma(), columns, splits, rounds}, kVectorBytes)
            .applies_tail = shape_.has_tail && !swapped && splits == 1 && rounds == 1 &&
                            !shape_.has_int64_sums && shape_.columns % 4 == 0;
      });
    }
  }

  // Calls visit(PanelSettings) with each tile height and split-K factor worth trying.
  void for_each_panel(bool swapped, int entry_bytes, const auto& visit) const {
    const bool shared_table =
        device_.shared_bytes >= panel_bytes(entry_bytes) + table_bytes(entry_bytes);
    const int64_t chunks = shape_.taps * ceil_div(shape_.channels, kPanelChunk);
    const int64_t least =
        shape_.has_int64_sums ? ceil_div(chunks, INT32_MAX / UINT16_MAX / kPanelChunk) : 1;
    const int64_t rows = shape_.kernel_rows(swapped);
    const int64_t fewest = ceil_div(rows, panel_rows(entry_bytes));
    int previous = 0;
    // More and shorter tiles cost more panels, but may fill the last wave.
    for (const int64_t wanted : {fewest, fewest + 1, 2 * fewest + 2}) {
      const auto tile_rows = static_cast<int>(round_up(ceil_div(rows, wanted), 32));
      if (std::exchange(previous, tile_rows) == tile_rows) break;
      for_each_split(
          least, chunks, tiles(swapped, tile_rows, panel_columns(entry_bytes)),
          [&](int splits) { visit(PanelSettings{swapped, shared_table, tile_rows, splits}); });
    }
  }

  void add_panel(bool swapped) {
    for_each_panel(swapped, 2, [&](const PanelSettings& panel) {
      Plan& plan = add(panel, kPanelChunk);
      (swapped ? plan.w_block : plan.x_block) = kPanelChunk;
    });
  }

  // Offered only where the terms take a single launch without split-K.
  void add_residual(bool swapped) {
    const FactorSpec& factors = spec_.table.residual_factors;
    if (rounds_for(factors) != 1 || least_factored_splits(factors, 1) != 1) return;
    const FactoredSettings factored{
        .swapped = swapped,
        .wgmma = has_wgmma(),
        .tile_columns = shape_.kernel_columns(swapped) > 512 ? 128 : 64};
    for_each_panel(swapped, 1, [&](const PanelSettings& panel) {
      add(ResidualSettings{factored, panel}, kVectorBytes);
    });
  }

  const Shape& shape_;
  const Spec& spec_;
  const Device& device_;
  CostModel costs_;
  std::vector<Plan> plans_;
};

}  // namespace
}  // namespace cuda

std::vector<Plan> cuda_plans(const Shape& shape, const Spec& spec, const Device& device) {
  return cuda::Planner(shape, spec, device).plans();
}

}  // namespace approx
