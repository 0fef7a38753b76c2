// The ways to run a GEMM on the CPU, each with a rough count of the cycles that it takes.
#include <algorithm>
#include <bit>
#include <cmath>

#include "plan/plan.h"

namespace approx {
namespace {

constexpr double kCyclesPerSecond = 2e9;

// All costs are in cycles, fitted to the timings of benchmarks/choice.py.
struct Costs {
  double panel_build;           // for one k and one column
  double narrow_add, wide_add;  // for one k and one row, with a strip of 16 or 32 columns
  double word, slab;            // for one row and one column: a word of factors, a slab of them
  int factor_bytes, row_step, width, word_step;
};

constexpr Costs kCosts[] = {
    {148, 3.7, 9.5, 0.45, 2.6, 2, 4, 8, 1},         // portable
    {24, 1.35, 3.9, 0.068, 0.91, 2, 6, 16, 1},      // AVX2
    {28, 1.35, 1.46, 0.025, 0.55, 1, 8, 32, 1},     // AVX-512
    {28, 1.35, 1.46, 0.0028, 0.88, 1, 32, 32, 16},  // AMX
};

// One group of a GEMM, with the operands in the roles that a plan gives them.
struct Sizes {
  double rows, columns, depth;
  bool is_transposed;  // rows are adjacent in the output, so a tile is transposed to be stored
  bool is_swapped;     // the weights are the rows

  Sizes swapped() const { return {columns, rows, depth, !is_transposed, !is_swapped}; }
};

// How a kernel's tile size divides the output, and the cost of that apart from the products.
struct Tiling {
  double row_tiles, column_tiles;
  double selected_columns;  // Each tile sets its columns up, unless all have the same ones.
  double cycles;            // to set rows and columns up, and to store the outputs

  Tiling(const Sizes& s, cpu::TileSize most)
      : row_tiles(std::ceil(s.rows / most.rows)),
        column_tiles(std::ceil(s.columns / most.columns)),
        selected_columns(s.columns * (column_tiles > 1 ? row_tiles : 1)) {
    const bool transposes = s.is_transposed && s.rows > 1;
    const double runs = transposes
                            ? s.columns * std::max(row_tiles, std::ceil(s.rows / cpu::kTurnedRows))
                            : s.rows * column_tiles;
    cycles =
        3 * (s.rows + selected_columns) + 19 * runs + (transposes ? 0.8 * s.rows * s.columns : 0);
  }
};

double padded(double count, double step) { return std::ceil(count / step) * step; }

double reduce_cycles(const Sizes& s) {
  return Tiling(s, cpu::kReduceTile).cycles +
         s.rows * s.columns * (1.09 * s.depth + 29 * std::ceil(s.depth / 32));
}

double direct_cycles(const Sizes& s) {
  const Tiling tiling(s, cpu::kDirectTile);
  return tiling.cycles + s.rows * s.depth * (1.42 * s.columns + 1.3 * tiling.column_tiles);
}

double panel_cycles(const Sizes& s, const Spec& spec, Isa isa) {
  const Costs& costs = kCosts[static_cast<int>(isa)];
  const int width = s.columns <= 16 ? 16 : 32;
  const Tiling tiling(s, {cpu::kMaxLines, width});
  // Only the entries of the codes that occur are built, except by the portable routine.
  const double share = isa == Isa::Portable ? 1 : s.rows / (s.rows + 16 * tiling.row_tiles);
  const double build = tiling.row_tiles * s.depth * width * (share * costs.panel_build + 1.3);
  const double add = s.rows * (s.depth * (width == 16 ? costs.narrow_add : costs.wide_add) +
                               12.8 * std::ceil(s.depth / cpu::kPanelDepth));
  return tiling.cycles +
         static_cast<double>(spec.table.planes) * tiling.column_tiles * (build + add);
}

double factored_cycles(const Sizes& s, const FactorSpec& factors, Isa isa) {
  const Costs& costs = kCosts[static_cast<int>(isa)];
  const Tiling tiling(s, cpu::kFactoredTile);
  const auto with_offsets = [&](bool is_x, double count) {
    return (is_x ? factors.has_x_offset : factors.has_w_offset) ? count : 0;
  };
  const double offsets =
      0.64 * s.depth *
      (with_offsets(!s.is_swapped, s.rows) + with_offsets(s.is_swapped, tiling.selected_columns));
  if (factors.terms == 0) return tiling.cycles + offsets;

  const auto code_bytes = static_cast<double>(factors.terms * costs.factor_bytes);
  const auto words_of = [&](double codes) {
    return padded(codes * code_bytes / 4, costs.word_step);
  };
  const double slab = std::floor(4 * cpu::kFactoredWords / code_bytes);
  const double words =
      std::floor(s.depth / slab) * words_of(slab) + words_of(std::fmod(s.depth, slab));
  // A code's factors are copied as a power of two of bytes, 16 at a time.
  const double moves = std::bit_ceil(static_cast<unsigned>(std::ceil(code_bytes / 16)));
  const double expand = (s.rows * tiling.column_tiles + s.columns * tiling.row_tiles) *
                        (s.depth * (1 + 1.6 * (moves - 1)) + 0.092 * words);
  const double transpose = padded(s.columns, 4) * tiling.row_tiles * words;
  const double multiply = padded(s.rows, costs.row_step) * padded(s.columns, costs.width) *
                          (words * costs.word + std::ceil(s.depth / slab) * costs.slab);
  return tiling.cycles + offsets + expand + transpose + multiply;
}

// Each run is a product of its own, whose sums are then widened. The outputs are stored singly.
double limb_cycles(const Sizes& s, const LimbSpec& limbs, Isa isa) {
  const Tiling tiling(s, cpu::kFactoredTile);
  const double codes = s.depth * (s.rows * tiling.column_tiles + s.columns * tiling.row_tiles);
  double cycles = limbs.has_x_offset || limbs.has_w_offset ? 2 * codes : 0;
  for (const auto& [shift, terms] : limbs.runs) {
    if (terms == 0) break;
    cycles += factored_cycles(s, {.terms = terms}, isa) + 3 * codes + 2 * s.rows * s.columns;
  }
  return cycles;
}

Sizes sizes_of(const Shape& shape) {
  return {static_cast<double>(shape.rows), static_cast<double>(shape.columns),
          static_cast<double>(shape.depth()), shape.rows_are_adjacent, false};
}

Plan plan_of(const cpu::Settings& settings, double cycles, const Device& device) {
  return {.settings = settings,
          .seconds = cycles / kCyclesPerSecond / std::max(device.processors, 1)};
}

}  // namespace

std::vector<Plan> cpu_limb_plans(const Shape& shape, const Spec& spec, const Device& device) {
  std::vector<Plan> plans;
  if (!spec.limbs.exists()) return plans;
  const Sizes sizes = sizes_of(shape);
  for (int level = static_cast<int>(device.isa); level >= 0; --level) {
    const auto isa = static_cast<Isa>(level);
    for (const bool swapped : {false, true}) {
      const double cycles = limb_cycles(swapped ? sizes.swapped() : sizes, spec.limbs, isa);
      plans.push_back(plan_of(cpu::FactoredSettings{isa, swapped},
                              cycles * static_cast<double>(shape.groups), device));
    }
  }
  return plans;
}

// Every plan takes unpadded codes with their channels last, and needs no scratch memory. The order
// of the plans does not depend on the threads, so neither does a sum of floats.
std::vector<Plan> cpu_plans(const Shape& shape, const Spec& spec, const Device& device) {
  const Sizes sizes = sizes_of(shape);
  std::vector<Plan> plans;
  const auto offer = [&](const cpu::Settings& settings, double cycles, double setup = 0) {
    plans.push_back(plan_of(settings, cycles * static_cast<double>(shape.groups) + setup, device));
  };

  // Table look-ups in these two are scalar, so only the best instruction set is offered.
  offer(cpu::ReduceSettings{device.isa}, reduce_cycles(sizes));
  if (spec.family != Family::Table) return plans;
  offer(cpu::DirectSettings{device.isa}, direct_cycles(sizes.swapped()));

  for (int level = static_cast<int>(device.isa); level >= 0; --level) {
    const auto isa = static_cast<Isa>(level);
    for (const bool swapped : {false, true}) {
      const Sizes s = swapped ? sizes.swapped() : sizes;
      // AMX has no panel of its own.
      if (isa != Isa::Amx) offer(cpu::PanelSettings{isa, swapped}, panel_cycles(s, spec, isa));
      if (spec.table.factors.exists()) {
        offer(cpu::FactoredSettings{isa, swapped}, factored_cycles(s, spec.table.factors, isa),
              1400 * static_cast<double>(spec.table.factors.terms));
      }
    }
  }
  return plans;
}

}  // namespace approx
