// The ways to run a multiplier that is a function: a formula, a wide table or a C model. Costs
// count instructions, of which a GPU's multiprocessor issues 128 a clock.
#include <algorithm>

#include "core/epilogue.h"
#include "plan/plan.h"

namespace approx {
namespace {

double real(int64_t count) { return static_cast<double>(count); }

// Of one product of decoded operands.
double product_cost(const Spec& spec) { return spec.is_float() ? 4 : 15; }

// The same on the CPU, where it decides whether limbs pay. Nothing is known of a C model's length.
double cpu_product_cost(const Spec& spec) {
  if (spec.family == Family::WideTable || spec.family == Family::CompiledInteger) return 120;
  return product_cost(spec) + 12 * real(std::min(spec.formula.columns, 16));
}

// As in cpu_plans, the order of the plans does not depend on the threads.
std::vector<Plan> on_cpu(const Shape& shape, const Spec& spec, const Device& device) {
  std::vector<Plan> plans = cpu_limb_plans(shape, spec, device);
  const double depth = real(shape.depth()), cost = cpu_product_cost(spec);
  const auto offer = [&](const auto& settings, double instructions) {
    const double per_second =
        (settings.isa == Isa::Portable ? 2e10 : 4e10) * std::max(device.processors, 1);
    plans.push_back({.settings = cpu::Settings(settings),
                     .seconds = real(shape.groups) * instructions / per_second});
  };
  const auto tiled = [&](int64_t rows, int64_t columns) {
    return depth * real(round_up(columns, 32)) *
           (real(rows) * cost + real(ceil_div(rows, 128)) * 60);
  };
  for (const Isa isa : {Isa::Avx2, Isa::Portable}) {
    if (isa > device.isa) continue;
    offer(cpu::ReduceSettings{isa}, real(shape.rows * shape.columns) * (depth * (cost + 8) + 800));
    offer(cpu::TiledSettings{.isa = isa, .swapped = false}, tiled(shape.rows, shape.columns));
    offer(cpu::TiledSettings{.isa = isa, .swapped = true}, tiled(shape.columns, shape.rows));
  }
  return plans;
}

std::vector<Plan> on_gpu(const Shape& shape, const Spec& spec, const Device& device) {
  constexpr double kClockHz = 1.7e9, kLanes = 128, kLoadClocks = 600;
  const int64_t outputs = shape.groups * shape.rows * shape.columns;
  const double depth = real(shape.depth()), cost = product_cost(spec);
  const double lanes = kLanes * device.processors;
  const int64_t code_sums = shape.groups * ((shape.w_has_zero_point ? shape.rows : 0) +
                                            (shape.x_has_zero_point ? shape.columns : 0));

  std::vector<Plan> plans;
  const auto offer = [&](const cuda::Settings& settings, int alignment, double clocks) {
    plans.push_back({.settings = settings,
                     .alignment = alignment,
                     .scratch_bytes = code_sums * int64_t{sizeof(RowSums)},
                     .seconds = (clocks + 4500) / kClockHz});
  };

  const int vector_codes = cuda::kVectorBytes / spec.function_code_bytes();
  const int64_t vectors = shape.taps * ceil_div(shape.channels, vector_codes);
  int warps = 1;
  while (warps < 8 && vectors >= int64_t{256} * warps &&
         outputs * warps <= int64_t{128} * device.processors) {
    warps *= 2;
  }
  const double per_output = real(round_up(vectors, 32) * vector_codes) * (cost + 25) + 8000;
  offer(cuda::ReduceSettings{.warps_per_output = warps}, vector_codes,
        std::max(real(outputs) * per_output / lanes, real(ceil_div(vectors, 128 * warps)) * 2000));

  // The direct kernel's lanes read neighbouring pixels, which are adjacent only when a pixel has
  // one channel.
  const double per_product = cost + 20 + 4 * real(std::min<int64_t>(shape.channels, 32));
  offer(cuda::DirectSettings{}, 1,
        std::max(real(outputs) * (depth * per_product + 150) / lanes, depth * kLoadClocks / 2));

  for (const int tile : {128, 64}) {
    if (tile == 128 && !spec.is_float()) continue;  // 64-bit sums would not fit the registers
    const int64_t blocks =
        shape.groups * ceil_div(shape.rows, tile) * ceil_div(shape.columns, tile);
    const double block = tile * tile * (depth * (cost + 96.0 / tile) + 40) / kLanes;
    // A lone block has no neighbour to hide its latencies behind.
    offer(cuda::TiledSettings{tile}, 1,
          (real(ceil_div(blocks, device.processors)) + 0.3) * block + 4 * kLoadClocks);
  }
  return plans;
}

}  // namespace

std::vector<Plan> function_plans(const Shape& shape, const Spec& spec, const Device& device) {
  return device.is_cuda ? on_gpu(shape, spec, device) : on_cpu(shape, spec, device);
}

}  // namespace approx
