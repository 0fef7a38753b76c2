// Runs a kernel's settings as a sequence of launches.
#include "cuda/dense.cuh"
#include "cuda/dense_runs.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/scratch.h"
#include "cuda/stages.h"
#include "multiplier/limbs.h"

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

// Hands out the stages of a GEMM. Where they accumulate, the first one writes its sums if it is
// alone on each output, and otherwise the output is cleared for it.
class Stages {
 public:
  Stages(const Problem& problem, bool swapped) : problem_(problem), swapped_(swapped) {}

  Stage next(int splits, int64_t weight = 1) {
    if (is_first_ && splits > 1) clear_output();
    const Stage stage{swapped_ ? problem_.swapped() : problem_, !is_first_ || splits > 1, weight};
    is_first_ = false;
    // The constant and the RowSums are added by the first stage alone.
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

// The panel kernel reads the rows' codes in blocks, and the factored kernel with channels last.
Codes in_blocks(const Problem& p, void* buffer) {
  Source source{.data = p.x.data, .dtype = Dtype::Int8};
  source.group = {p.groups, p.x.group_stride};
  source.image = {p.x.pixels, p.padded_channels};
  source.channel = {p.padded_channels, 1};
  encode({source, 1, 1, p.padded_channels, kPanelChunk, 1, buffer, nullptr});
  return {buffer, int64_t{p.x.pixels} * p.padded_channels, p.x.pixels, kPanelChunk};
}

// One call operator for each kernel's settings.
struct Runner {
  const Problem& problem;
  const Shape& shape;
  const Multiplier& multiplier;
  const Device& device;
  void* memory;
  const Fusion& fusion;

  void operator()(const ReduceSettings& s) const {
    if (spec().family != Family::Table) return reduce(functor_stage(), multiplier, s);
    const Scratch scratch(shape, spec(), s);
    run_stages(scratch, false, nullptr, s.shared_table ? spec().table.base : 0,
               [&](Stages& stages) {
                 if (!s.shared_table) return reduce(stages.next(1), multiplier, s);
                 for (int plane = 0; plane < spec().table.planes; ++plane) {
                   reduce_plane(stages.next(1, plane_weight(plane)), table().planes[kX][plane][0],
                                s, device);
                 }
               });
  }

  void operator()(const DirectSettings& s) const {
    if (s.depthwise) return depthwise(problem, multiplier, *fusion.tail, device);
    if (spec().is_function()) return direct(functor_stage(), multiplier);
    direct_table(problem, table(), shape.has_int64_sums);
  }

  void operator()(const OrderedSettings& s) const { ordered(problem, multiplier, s); }

  void operator()(const TiledSettings& s) const { tiled(functor_stage(), multiplier, s); }

  void operator()(const FactoredSettings& s) const {
    const Scratch scratch(shape, spec(), s);
    run_stages(scratch, s.swapped, &table().factors, 0,
               [&](Stages& stages) { run_terms(stages, scratch, table().factors, s); });
  }

  void operator()(const DenseSettings& s) const {
    const Scratch scratch(shape, spec(), s);
    if (!spec().is_function()) {
      return run_stages(scratch, false, &table().factors, 0,
                        [&](Stages& stages) { run_dense(stages.next(1), scratch, s); });
    }
    if (!spec().is_float()) {
      const LimbTables limbs = limb_tables(multiplier);
      const auto request = [&](bool wanted, int64_t offset, bool has_offsets, int operand) {
        return CodeSumsRequest{static_cast<RowSums*>(wanted ? at(offset) : nullptr),
                               has_offsets ? limbs.offsets[operand] : nullptr,
                               (operand == kX ? spec().x : spec().w).bits};
      };
      const auto rows =
          request(scratch.row_sums, scratch.row_sums_at, scratch.factors.has_x_offset, kX);
      const auto columns =
          request(scratch.column_sums, scratch.column_sums_at, scratch.factors.has_w_offset, kW);
      return run_dense({with_code_sums(problem, rows, columns)}, scratch, s);
    }
    // NaN, Inf and extreme magnitudes have no exact terms. The tiled kernel then does it all again.
    auto* out_of_range = static_cast<int*>(at(scratch.flag_at));
    clear(out_of_range, sizeof(int));
    run_dense({problem}, scratch, s);
    tiled({problem}, multiplier, {.tile_size = 128}, out_of_range);
  }

  void operator()(const PanelSettings& s) const {
    run_stages({shape, spec(), s}, s.swapped, nullptr, spec().table.base, [&](Stages& stages) {
      for (int plane = 0; plane < spec().table.planes; ++plane) {
        panel(stages.next(s.splits, plane_weight(plane)),
              table().planes[column_operand(s.swapped)][plane][0], s, device);
      }
    });
  }

  void operator()(const ResidualSettings& s) const {
    const Scratch scratch(shape, spec(), s);
    run_stages(scratch, s.panel.swapped, &table().residual_factors, 0, [&](Stages& stages) {
      run_terms(stages, scratch, table().residual_factors, s.factored);
      Stage stage = stages.next(s.panel.splits, spec().table.residual_step);
      stage.x = in_blocks(stage, at(scratch.repacked_at));
      panel(stage, table().residual[column_operand(s.panel.swapped)][0], s.panel, device);
    });
  }

 private:
  static int column_operand(bool swapped) { return swapped ? kX : kW; }
  static int64_t plane_weight(int plane) { return int64_t{1} << 16 * plane; }

  const Spec& spec() const { return multiplier.spec; }
  const TableData& table() const { return multiplier.table(); }
  void* at(int64_t offset) const { return static_cast<char*>(memory) + offset; }

  // Anything but an 8-bit table runs in a single stage.
  Stage functor_stage() const {
    auto* sums = static_cast<RowSums*>(memory);
    const Epilogue& out = problem.epilogue;
    const int64_t rows = out.columns.has_zero_point ? int64_t{problem.groups} * problem.rows : 0;
    return {with_code_sums(problem, {rows != 0 ? sums : nullptr},
                           {out.rows.has_zero_point ? sums + rows : nullptr})};
  }

  // Runs a table's main kernels between the row sums and the finishing pass, where the scratch
  // layout has those. `base` is what the kernels leave out of every product.
  template <class MainKernels>
  void run_stages(const Scratch& scratch, bool swapped, const FactorData* factors, int64_t base,
                  const MainKernels& main_kernels) const {
    Problem whole = problem;
    whole.epilogue.rows.constant = base * problem.depth();
    if (scratch.row_sums || scratch.column_sums) {
      const auto request = [&](OperandParams& params, bool wanted, int64_t offset, bool has_offsets,
                               int operand) {
        auto* sums = static_cast<RowSums*>(wanted ? at(offset) : nullptr);
        params.sums = sums;
        return SumsRequest{sums, has_offsets ? factors->offsets[operand] : nullptr};
      };
      row_sums(problem,
               request(whole.epilogue.rows, scratch.row_sums, scratch.row_sums_at,
                       scratch.factors.has_x_offset, kX),
               request(whole.epilogue.columns, scratch.column_sums, scratch.column_sums_at,
                       scratch.factors.has_w_offset, kW));
    }

    Problem summed = whole;
    if (scratch.has_partial) {
      summed.epilogue = partial_epilogue(whole, at(scratch.partial_at), shape.has_int64_sums);
    }
    Stages stages(summed, swapped);
    main_kernels(stages);
    if (scratch.has_partial) finish(whole, summed.epilogue);
  }

  void run_terms(Stages& stages, const Scratch& scratch, const FactorData& data,
                 const FactoredSettings& s) const {
    const auto steps = static_cast<int>(factored_steps(shape));
    const int columns = column_operand(s.swapped), per_round = ceil_div(steps, s.rounds);
    void* expanded = at(scratch.expanded_at);
    for (int first = 0; first < steps; first += per_round) {
      const auto terms = [&](int operand) {
        return Terms{reinterpret_cast<const uint32_t*>(data.terms[operand]),
                     Passes(scratch.factors.terms), first, lesser(per_round, steps - first)};
      };
      const Stage stage = stages.next(s.splits);
      const bool is_ready = &data == &table().factors && comes_expanded(shape, s);
      if (!is_ready) expand(stage, terms(columns), s.tile_columns, expanded);
      factored(stage, terms(1 - columns), is_ready ? fusion.w_terms : expanded, s, fusion.tail);
    }
  }

  void run_dense(const Stage& stage, const Scratch& scratch, const DenseSettings& s) const {
    const auto kernel = spec().is_float()                     ? dense<float>
                        : dense_sum_bytes(shape, spec()) == 8 ? dense<int64_t>
                                                              : dense<uint32_t>;
    int64_t first = 0, end = 0;
    int number = 0;
    for (const LimbSpec::Run& run : dense_runs(spec())) {
      for (end += run.terms * dense_steps_per_term(shape, spec()); first < end; ++number) {
        const DenseRound round{
            .rows = at(scratch.expanded_rows_at),
            .columns = at(scratch.expanded_at),
            .partial = at(scratch.partial_at),
            .steps = static_cast<int>(lesser<int64_t>(s.steps_per_round, end - first)),
            .shift = run.shift,
            .is_first = number == 0,
            .is_last = number == s.rounds - 1};
        expand_dense(stage, multiplier, round, first, device,
                     static_cast<int*>(at(scratch.flag_at)));
        kernel(stage, round, s.wgmma, device, fusion.tail);
        first += round.steps;
      }
    }
  }
};

}  // namespace

void multiply(const Problem& problem, const Shape& shape, const Multiplier& multiplier,
              const Settings& settings, const Device& device, void* scratch, const Fusion& fusion) {
  std::visit(Runner{problem, shape, multiplier, device, scratch, fusion}, settings);
}

void expand_weights(const Problem& problem, const Shape& shape, const Multiplier& multiplier,
                    void* out) {
  const Terms terms{reinterpret_cast<const uint32_t*>(multiplier.table().factors.terms[kW]),
                    Passes(multiplier.spec.table.factors.terms), 0,
                    static_cast<int>(factored_steps(shape))};
  expand(problem, terms, shape.expanded_tile, out);
}

}  // namespace approx::cuda
