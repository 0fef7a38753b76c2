// Runs a plan as a sequence of launches.
#include "cuda/compiled.h"
#include "cuda/functions.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/stages.h"

namespace approx::cuda {
namespace {

// Raw sums in a dense buffer, whose contiguous direction is the output's.
Epilogue partial_epilogue(const Problem& p, void* buffer, bool has_int64_sums) {
  const bool by_rows = p.epilogue.rows.stride() < p.epilogue.columns.stride();
  Epilogue partial{.out = buffer, .dtype = has_int64_sums ? Dtype::Int64 : Dtype::Int32};
  partial.rows.count = p.rows;
  partial.rows.group_stride = int64_t{p.rows} * p.columns;
  partial.rows.image_stride = by_rows ? 1 : p.columns;
  partial.columns.count = p.columns;
  partial.columns.image_stride = by_rows ? p.rows : 1;
  return partial;
}

// Hands out the stages of a product. Where they accumulate, the first one writes its sums if it is
// alone on each output, and otherwise the output is cleared for it.
class Stages {
 public:
  Stages(const Problem& problem, const Plan& plan) : problem_(problem), swapped_(plan.swapped) {}

  Stage next(int splits, int64_t weight = 1) {
    if (is_first_ && splits > 1) clear_output();
    const Stage stage{swapped_ ? problem_.swapped() : problem_, !is_first_ || splits > 1, weight};
    is_first_ = false;
    // What belongs to the lines is added once.
    problem_.epilogue.rows.constant = 0;
    problem_.epilogue.rows.sums = problem_.epilogue.columns.sums = nullptr;
    return stage;
  }

 private:
  // Only a linear layer has raw outputs, and only a slice of its columns has gaps.
  void clear_output() const {
    const Epilogue& out = problem_.epilogue;
    const size_t size = size_of(out.dtype),
                 pitch = greater<int64_t>(out.rows.image_stride, problem_.columns);
    clear(out.out, problem_.columns * size, size_t{1} * problem_.groups * problem_.rows,
          pitch * size);
  }

  Problem problem_;
  bool swapped_, is_first_ = true;
};

void run_factors(Stages& stages, const FactorData& data, const FactorSpec& spec, const Plan& plan,
                 int steps, void* expanded) {
  const int rows = plan.swapped ? kW : kX, per_round = ceil_div(steps, plan.rounds);
  const auto words = [&](int side) { return reinterpret_cast<const uint32_t*>(data.terms[side]); };
  for (int first = 0; first < steps; first += per_round) {
    const int count = lesser(per_round, steps - first);
    const Stage stage = stages.next(plan.splits);
    expand(stage, {words(1 - rows), Passes(spec.terms), first, count}, plan.tile, expanded);
    factored(stage, {words(rows), Passes(spec.terms), first, count}, expanded, plan);
  }
}

// The panel kernel reads the rows' codes in blocks, and the factored kernel with channels last.
Codes in_blocks(const Problem& p, void* buffer) {
  Source source{.data = p.x.data, .dtype = Dtype::Int8};
  source.group = {p.groups, p.x.group_stride};
  source.image = {p.x.pixels, p.padded_channels};
  source.channel = {p.padded_channels, 1};
  encode({source, 1, 1, p.padded_channels, kPanelChunk, 1, buffer, nullptr});
  return {buffer, int64_t{p.x.pixels} * p.padded_channels, p.x.pixels, kPanelChunk};
}

}  // namespace

void multiply(const Problem& whole, const Shape& shape, const Multiplier& multiplier,
              const Plan& plan, const Device& device, void* memory) {
  const Spec& spec = multiplier.spec;
  if (spec.is_compiled()) return multiply_compiled(whole, spec, plan, memory);
  if (spec.is_function()) {
    if (spec.is_float()) return multiply_floats(whole, multiplier, plan);
    return multiply_integers(whole, multiplier, plan, memory);
  }
  if (spec.is_float()) return reduce({whole}, nullptr, plan, device);
  if (plan.kernel == Kernel::Direct) return direct(whole, multiplier, shape.has_int64_sums);

  const TableData& table = multiplier.table();
  const Scratch scratch(shape, spec, plan);
  const auto at = [&](int64_t offset) -> void* { return static_cast<char*>(memory) + offset; };
  const FactorSpec* factors = factors_of(plan, spec);
  const FactorData& factor_data = plan.residual ? table.residual_factors : table.factors;
  const bool reads_planes = !factors && (plan.kernel == Kernel::Panel || plan.shared_table);

  Problem problem = whole;
  if (reads_planes) problem.epilogue.rows.constant = spec.table.base * problem.depth();
  if (scratch.row_sums || scratch.column_sums) {
    const auto request = [&](OperandParams& side, bool wanted, int64_t offset, bool has_offsets,
                             int operand) {
      auto* sums = static_cast<RowSums*>(wanted ? at(offset) : nullptr);
      side.sums = sums;
      return SumsRequest{sums, has_offsets ? factor_data.offsets[operand] : nullptr};
    };
    row_sums(whole,
             request(problem.epilogue.rows, scratch.row_sums, scratch.row_sums_at,
                     factors && factors->has_x_offset, kX),
             request(problem.epilogue.columns, scratch.column_sums, scratch.column_sums_at,
                     factors && factors->has_w_offset, kW));
  }

  Problem summed = problem;
  if (scratch.has_partial()) {
    summed.epilogue = partial_epilogue(problem, at(scratch.partial_at), shape.has_int64_sums);
  }
  Stages stages(summed, plan);
  const auto steps = static_cast<int>(factored_steps(shape));
  const int by_column = plan.swapped ? kX : kW;
  if (plan.kernel == Kernel::Factored) {
    run_factors(stages, factor_data, *factors, plan, steps, at(scratch.expanded_at));
  } else if (plan.residual) {
    const Plan terms{
        .swapped = plan.swapped, .wgmma = plan.wgmma, .tile = residual_tile(shape, plan)};
    run_factors(stages, factor_data, *factors, terms, steps, at(scratch.expanded_at));
    Stage stage = stages.next(plan.splits, spec.table.residual_step);
    stage.x = in_blocks(stage, at(scratch.blocks_at));
    panel(stage, table.residual[by_column], plan, device);
  } else if (!reads_planes) {
    reduce(stages.next(1), table.products[kX], plan, device);
  } else {
    for (int plane = 0; plane < spec.table.planes; ++plane) {
      const Stage stage = stages.next(plan.splits, int64_t{1} << 16 * plane);
      if (plan.kernel == Kernel::Panel) {
        panel(stage, table.planes[by_column][plane], plan, device);
      } else {
        reduce(stage, table.planes[kX][plane], plan, device);
      }
    }
  }
  if (scratch.has_partial()) finish(problem, summed.epilogue);
}

}  // namespace approx::cuda
