// Costs are in clocks of one multiprocessor, fitted by least squares to what `benchmarks/choice.py
// --csv` measures on Hopper. Only their order matters.
#include "plan/cuda_cost.h"

#include <algorithm>

namespace approx::cuda {
namespace {

constexpr double kClockHz = 1.7e9;
// Without wgmma, or without room for a table in shared memory. These two are estimates.
constexpr double kMmaFactor = 2, kGlobalTableChunk = 1200;

constexpr double kLaunch = 7230;
constexpr double kByte = 0.0829;  // of device memory
constexpr double kClear = 3670;
constexpr double kAddedByte = 0.0422;  // of sums that a split adds atomically
constexpr double kFinishedByte = 0.118;
constexpr double kSummedCode = 0.121;  // of the row sums
constexpr double kSummedOffset = 0.0383;
constexpr double kPackedCode = 0.165;  // that is laid out anew

constexpr double kReduceOutput = 109;
constexpr double kReduceVector = 6.17;
constexpr double kReduceSharedVector = 1.79;
constexpr double kReduceRound = 2000;  // the latency of the loads in flight
constexpr double kReduceTable = 1800;

constexpr double kDirectOutput = 0.508;
constexpr double kDirectProduct = 0.113;

constexpr double kFactoredProduct = 1.35;  // a step of one term for one column of a tile
constexpr double kFactoredLookup = 415;    // a step of the rows' codes
constexpr double kFactoredPass = 391;
constexpr double kFactoredBlock = 568;
constexpr double kFactoredStore = 10.8;  // for each column of a tile
constexpr double kFactoredAdd = 1.12;
constexpr double kLoneStep = 439;  // latencies that other resident blocks would hide
constexpr double kLoneBlock = 1040;
constexpr double kExpandedByte = 0.0625;

constexpr double kPanelShortRow = 0.829;  // a chunk
constexpr double kPanelByteRow = 0.979;
constexpr double kPanelShortBuild = 1970;
constexpr double kPanelByteBuild = 1310;
constexpr double kPanelOutput = 0.482;
constexpr double kPanelAdd = 0.0131;
constexpr double kPanelTile = 5310;
constexpr double kPanelTable = 623;

double real(int64_t count) { return static_cast<double>(count); }

}  // namespace

CostModel::CostModel(const Shape& shape, const Spec& spec, const Device& device)
    : shape_(shape),
      spec_(spec),
      processors_(device.processors),
      shared_bytes_(device.shared_bytes),
      outputs_(real(shape.groups * shape.rows) * real(shape.columns)) {}

double CostModel::seconds(const ReduceSettings& s) const {
  const int64_t vectors = shape_.taps * ceil_div(shape_.channels, kVectorBytes / shape_.code_bytes);
  const double vector = s.shared_table ? kReduceSharedVector : kReduceVector;
  const double work =
      per_processor(outputs_) * (real(round_up(vectors, 16)) * vector + kReduceOutput);
  const double latency = real(ceil_div(vectors, 128 * s.warps_per_output)) * kReduceRound;
  const double once = std::max(work, latency);
  const double main = s.shared_table ? real(spec_.table.planes) * (once + kReduceTable) : once;
  return total_seconds(main, {shape_, spec_, s}, 1, false);
}

double CostModel::seconds(const DirectSettings& s) const {
  const double outputs = real(shape_.groups * shape_.columns * round_up(shape_.rows, 512));
  const double work =
      per_processor(outputs) * (real(shape_.depth()) * kDirectProduct + kDirectOutput);
  // One thread walks all of K, and waits for two loads at each k.
  const double main =
      std::max(s.depthwise ? work / 3 : work, real(shape_.depth()) * 400) + layout(false);
  return total_seconds(main, {shape_, spec_, s}, 1, false);
}

double CostModel::seconds(const FactoredSettings& s) const {
  return total_seconds(factored(s, spec_.table.factors), {shape_, spec_, s}, s.splits,
                       s.splits > 1);
}

double CostModel::seconds(const PanelSettings& s) const {
  const double main = layout(s.swapped) + panel(s, 2) * real(spec_.table.planes);
  return total_seconds(main, {shape_, spec_, s}, s.splits, s.splits > 1);
}

double CostModel::seconds(const ResidualSettings& s) const {
  const double main = repacking(s.panel.swapped) + panel(s.panel, 1) + kLaunch +
                      factored(s.factored, spec_.table.residual_factors);
  return total_seconds(main, {shape_, spec_, s}, s.panel.splits, false);
}

double CostModel::total_seconds(double main, const Scratch& scratch, int splits,
                                bool clears) const {
  return (kLaunch + main + row_sums(scratch) + accumulation(scratch, splits, clears)) / kClockHz;
}

double CostModel::per_processor(double clocks) const { return clocks / real(processors_); }

double CostModel::codes(int64_t rows) const {
  return real(shape_.groups * rows) * real(shape_.depth());
}

double CostModel::repacking(bool swapped) const {
  return kLaunch +
         per_processor(codes(shape_.kernel_rows(swapped)) / real(shape_.taps)) * kPackedCode;
}

// A layer's input is quantised in any case, and that pass writes any layout at no extra cost.
double CostModel::layout(bool swapped) const {
  return shape_.is_scaled && !swapped ? 0 : repacking(swapped);
}

double CostModel::row_sums(const Scratch& scratch) const {
  if (!scratch.row_sums && !scratch.column_sums) return 0;
  const auto operand = [&](bool wanted, int64_t rows, bool has_offset) {
    return wanted ? per_processor(codes(rows)) * (kSummedCode + (has_offset ? kSummedOffset : 0))
                  : 0;
  };
  return kLaunch + operand(scratch.row_sums, shape_.rows, scratch.factors.has_x_offset) +
         operand(scratch.column_sums, shape_.columns, scratch.factors.has_w_offset);
}

double CostModel::accumulation(const Scratch& scratch, int splits, bool clears) const {
  const double bytes = per_processor(outputs_) * (shape_.has_int64_sums ? 8 : 4);
  return (scratch.accumulates ? bytes * kAddedByte * splits : 0) +
         (clears ? kClear + bytes * kByte : 0) +
         (scratch.has_partial ? kLaunch + bytes * kFinishedByte : 0);
}

double CostModel::factored(const FactoredSettings& s, const FactorSpec& factors) const {
  const int64_t rows = shape_.kernel_rows(s.swapped), columns = shape_.kernel_columns(s.swapped);
  const int tile = s.tile_columns;
  const Passes passes(factors.terms);
  const double steps = real(ceil_div(factored_steps(shape_), int64_t{s.rounds} * s.splits));
  const double step =
      (passes.width * tile * kFactoredProduct + kFactoredLookup) * (s.wgmma ? 1 : kMmaFactor);
  const double store = tile * (kFactoredStore + (s.splits > 1 ? kFactoredAdd : 0));
  const double block = passes.count * (steps * step + kFactoredPass) + kFactoredBlock + store;

  const int64_t tiles = shape_.groups * ceil_div(rows, kFactoredRows) * ceil_div(columns, tile);
  const int64_t blocks = ceil_div(tiles * s.splits, processors_);
  // Each block also takes 1 KiB of the multiprocessor's memory, which one alone leaves over.
  const int64_t room = (shared_bytes_ + 1024) / (factored_bytes(s.wgmma, tile) + 1024);
  const int64_t resident = std::clamp<int64_t>(room, 1, tile == 64 ? 3 : 2);
  const double lone = passes.count * steps * kLoneStep + kLoneBlock;
  const int64_t last = (blocks - 1) % resident + 1;
  const double exposed =
      lone * (real((blocks - last) / resident) / real(resident * resident) + 1 / real(last * last));
  const double memory = per_processor(codes(rows) / real(shape_.taps) + 4 * outputs_) * kByte;

  const double main = std::max((real(blocks) * block + exposed) * s.rounds, memory);
  if (&factors == &spec_.table.factors && comes_expanded(shape_, s)) return main;
  const double expanded = real(shape_.groups * round_up(columns, tile)) *
                          real(factored_steps(shape_) * kFactoredStep * (passes.terms() + 1));
  return main + per_processor(expanded) * kExpandedByte + kLaunch * s.rounds;
}

double CostModel::panel(const PanelSettings& s, int entry_bytes) const {
  const int columns = panel_columns(entry_bytes);
  const int64_t chunks = shape_.taps * ceil_div(shape_.channels, kPanelChunk);
  const double chunk = (entry_bytes == 1 ? s.tile_rows * kPanelByteRow + kPanelByteBuild
                                         : s.tile_rows * kPanelShortRow + kPanelShortBuild) +
                       (s.shared_table ? 0 : kGlobalTableChunk);
  const double output = kPanelOutput + (s.splits > 1 ? kPanelAdd : 0);
  const double block =
      real(ceil_div(chunks, s.splits)) * chunk + s.tile_rows * columns * output + kPanelTile;

  const int64_t tiles = shape_.groups * ceil_div(shape_.kernel_rows(s.swapped), s.tile_rows) *
                        ceil_div(shape_.kernel_columns(s.swapped), columns);
  const double waves = real(ceil_div(tiles * s.splits, processors_));
  return waves * block + (s.splits > 1 ? waves : 1) * kPanelTable;
}

}  // namespace approx::cuda
