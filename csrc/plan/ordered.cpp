// The ways to run a sum whose order matters. Costs are rough, in clocks of a processor.
#include "plan/plan.h"

namespace approx {
namespace {

double real(int64_t count) { return static_cast<double>(count); }

// Whether 16-bit entries and 32-bit sums will do.
bool suits_planes(const Shape& shape, const Spec& spec) {
  return spec.family == Family::Table && spec.table.planes == 1 && !shape.has_int64_sums;
}

// As in cpu_plans, the order of the plans does not depend on the threads.
std::vector<Plan> on_cpu(const Shape& shape, const Spec& spec, const Device& device) {
  std::vector<Plan> plans;
  for (const Isa isa : {Isa::Avx2, Isa::Portable}) {
    if (isa > device.isa) continue;
    for (const bool swapped : {false, true}) {
      const int64_t rows = shape.kernel_rows(swapped);
      const int64_t strips = ceil_div(shape.kernel_columns(swapped), cpu::kOrderedLanes);
      const auto offer = [&](bool has_panel, double clocks_per_step) {
        const double per_second = (isa == Isa::Portable ? 1.5e9 : 3e9) * device.processors;
        plans.push_back({.settings = cpu::Settings(cpu::OrderedSettings{isa, swapped, has_panel}),
                         .seconds = real(shape.groups * strips * shape.depth()) * clocks_per_step /
                                    per_second});
      };
      offer(false, 100 + 80 * real(rows));
      if (suits_planes(shape, spec)) {
        offer(true, 900 * real(ceil_div(rows, cpu::kMaxLines)) + 7 * real(rows));
      }
    }
  }
  return plans;
}

std::vector<Plan> on_gpu(const Shape& shape, const Spec& spec, const Device& device) {
  using Settings = cuda::OrderedSettings;
  using enum Settings::Path;
  constexpr double kClockHz = 1.7e9, kLaunchClocks = 4500;
  const AccumulatorSpec& accumulator = shape.accumulator;
  const double depth = real(shape.depth());

  std::vector<Plan> plans;
  const auto offer = [&](Settings::Path path, double clocks) {
    plans.push_back({.settings = cuda::Settings(Settings{path}),
                     .seconds = (clocks + kLaunchClocks) / kClockHz});
  };
  // `cost` is in clocks of a multiprocessor for the 32 products of a warp.
  const auto offer_tiled = [&](Settings::Path path, int rows, int columns, double cost) {
    const int64_t blocks =
        shape.groups * ceil_div(shape.rows, rows) * ceil_div(shape.columns, columns);
    const double block = rows * columns / 32.0 * (depth * cost + 20) + 4000;
    offer(path, real(ceil_div(blocks, device.processors)) * block);
  };
  const auto offer_chained = [&](Settings::Path path, double cost) {
    offer_tiled(path, cuda::kChainedTile, cuda::kChainedTile, cost);
  };

  const double warps = real(ceil_div(shape.groups * shape.rows * shape.columns, 32));
  offer(Direct, greater(warps * (depth * 50 + 100) / device.processors, depth * 400));
  offer_tiled(General, cuda::kGeneralRows, cuda::kGeneralColumns, 14);
  if (accumulator.tree_levels != 0) return plans;

  if (spec.is_float()) {
    const bool is_plain = !spec.is_compiled() && spec.family != Family::MantissaTable;
    if (is_plain && cuda::rounds_to_16_bits(accumulator)) offer_chained(Floats, 2.5);
    return plans;
  }
  const bool has_room = device.shared_bytes >= cuda::kOrderedSharedBytes;
  const bool is_table = accumulator.kind == AdderKind::Table;
  if (spec.family != Family::Table || shape.has_int64_sums || (is_table && !has_room)) return plans;
  const double adder = is_table ? 3.5 : accumulator.kind == AdderKind::LowerOr ? 1 : 0;
  if (spec.table.factors.exists() && spec.table.factors.terms <= 4) {
    offer_chained(Terms, 0.7 + adder);
  }
  if (suits_planes(shape, spec)) {
    offer_chained(GlobalPlane, 5 + adder);
    if (has_room && !is_table) offer_chained(SharedPlane, 3);
  }
  return plans;
}

}  // namespace

std::vector<Plan> ordered_plans(const Shape& shape, const Spec& spec, const Device& device) {
  return device.is_cuda ? on_gpu(shape, spec, device) : on_cpu(shape, spec, device);
}

}  // namespace approx
