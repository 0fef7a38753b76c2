// Predicts the time of a plan on a GPU. Costs are in clocks of one multiprocessor, fitted by least
// squares to what `benchmarks/choice.py --csv` measures on Hopper. Only their order matters.
#include <algorithm>

#include "core/plan_cuda.h"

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

class Cost {
 public:
  Cost(const Shape& shape, const Spec& spec, const Device& device, const Plan& plan)
      : shape_(shape),
        spec_(spec),
        plan_(plan),
        processors_(device.processors),
        rows_(plan.swapped ? shape.columns : shape.rows),
        columns_(plan.swapped ? shape.rows : shape.columns),
        outputs_(real(shape.groups * shape.rows) * real(shape.columns)) {}

  double clocks() const {
    if (plan_.kernel == Kernel::Direct) return kLaunch + direct();
    const double main = plan_.kernel == Kernel::Reduce  ? reduce()
                        : plan_.kernel == Kernel::Panel ? panel()
                                                        : factored(plan_.tile, plan_.splits);
    return kLaunch + main + row_sums() + accumulation();
  }

 private:
  double each(double work) const { return work / real(processors_); }
  double codes(int64_t lines) const { return real(shape_.groups * lines) * real(shape_.depth()); }
  double packing() const {
    // A layer's input is quantised in any case, and can take any layout for free.
    const bool is_free = shape_.is_scaled && !plan_.swapped && !plan_.residual;
    return is_free ? 0 : kLaunch + each(codes(rows_) / real(shape_.taps)) * kPackedCode;
  }

  double row_sums() const {
    const Scratch scratch(shape_, spec_, plan_);
    if (!scratch.row_sums && !scratch.column_sums) return 0;
    const FactorSpec* factors = factors_of(plan_, spec_);
    const FactorSpec offsets = factors ? *factors : FactorSpec{};
    const auto side = [&](bool wanted, int64_t lines, bool has_offset) {
      return wanted ? each(codes(lines)) * (kSummedCode + (has_offset ? kSummedOffset : 0)) : 0;
    };
    return kLaunch + side(scratch.row_sums, shape_.rows, offsets.has_x_offset) +
           side(scratch.column_sums, shape_.columns, offsets.has_w_offset);
  }

  double accumulation() const {
    const Scratch scratch(shape_, spec_, plan_);
    const double bytes = each(outputs_) * (shape_.has_int64_sums ? 8 : 4);
    const bool clears = plan_.splits > 1 && !plan_.residual;
    return (scratch.accumulates ? bytes * kAddedByte * plan_.splits : 0) +
           (clears ? kClear + bytes * kByte : 0) +
           (scratch.has_partial() ? kLaunch + bytes * kFinishedByte : 0);
  }

  double reduce() const {
    const int64_t vectors = shape_.taps * ceil_div(shape_.channels, plan_.alignment);
    const double vector = plan_.shared_table ? kReduceSharedVector : kReduceVector;
    const double work = each(outputs_) * (real(round_up(vectors, 16)) * vector + kReduceOutput);
    const double latency = real(ceil_div(vectors, 128 * plan_.tile)) * kReduceRound;
    const double once = std::max(work, latency);
    return plan_.shared_table ? real(spec_.table.planes) * (once + kReduceTable) : once;
  }

  double direct() const {
    const double outputs = real(shape_.groups * shape_.columns * round_up(shape_.rows, 512));
    const double work = each(outputs) * (real(shape_.depth()) * kDirectProduct + kDirectOutput);
    // One thread walks all of K, and waits for two loads at each k.
    return std::max(work, real(shape_.depth()) * 400) + packing();
  }

  double factored(int tile, int splits) const {
    const Passes passes(factors_of(plan_, spec_)->terms);
    const double steps = real(ceil_div(factored_steps(shape_), int64_t{plan_.rounds} * splits));
    const double step =
        (passes.width * tile * kFactoredProduct + kFactoredLookup) * (plan_.wgmma ? 1 : kMmaFactor);
    const double store = tile * (kFactoredStore + (splits > 1 ? kFactoredAdd : 0));
    const double block = passes.count * (steps * step + kFactoredPass) + kFactoredBlock + store;

    const int64_t tiles = shape_.groups * ceil_div(rows_, kFactoredRows) * ceil_div(columns_, tile);
    const int64_t blocks = ceil_div(tiles * splits, processors_), resident = tile == 64 ? 3 : 2;
    const double lone = passes.count * steps * kLoneStep + kLoneBlock;
    const int64_t last = (blocks - 1) % resident + 1;
    const double exposed = lone * (real((blocks - last) / resident) / real(resident * resident) +
                                   1 / real(last * last));
    const double memory = each(codes(rows_) / real(shape_.taps) + 4 * outputs_) * kByte;

    const double expanded = real(shape_.groups * round_up(columns_, tile)) *
                            real(factored_steps(shape_) * kFactoredStep * (passes.terms() + 1));
    return std::max((real(blocks) * block + exposed) * plan_.rounds, memory) +
           each(expanded) * kExpandedByte + kLaunch * plan_.rounds;
  }

  double panel() const {
    const int columns = panel_columns(plan_.residual ? 1 : 2);
    const int64_t chunks = shape_.taps * ceil_div(shape_.channels, kPanelChunk);
    const double chunk = (plan_.residual ? plan_.tile * kPanelByteRow + kPanelByteBuild
                                         : plan_.tile * kPanelShortRow + kPanelShortBuild) +
                         (plan_.shared_table ? 0 : kGlobalTableChunk);
    const double output = kPanelOutput + (plan_.splits > 1 ? kPanelAdd : 0);
    const double block =
        real(ceil_div(chunks, plan_.splits)) * chunk + plan_.tile * columns * output + kPanelTile;

    const int64_t tiles = shape_.groups * ceil_div(rows_, plan_.tile) * ceil_div(columns_, columns);
    const double waves = real(ceil_div(tiles * plan_.splits, processors_));
    const double once = waves * block + (plan_.splits > 1 ? waves : 1) * kPanelTable;
    if (!plan_.residual) return packing() + once * real(spec_.table.planes);
    return packing() + once + kLaunch + factored(residual_tile(shape_, plan_), 1);
  }

  const Shape& shape_;
  const Spec& spec_;
  const Plan& plan_;
  int64_t processors_, rows_, columns_;  // after any swap
  double outputs_;
};

}  // namespace

double predict_seconds(const Shape& shape, const Spec& spec, const Device& device,
                       const Plan& plan) {
  return Cost(shape, spec, device, plan).clocks() / kClockHz;
}

}  // namespace approx::cuda
