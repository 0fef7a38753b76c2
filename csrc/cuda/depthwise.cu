// The direct kernel's form for the depthwise convolutions of a fused model, whose channels are
// last.
//
// Neighbouring lanes take neighbouring channels, so each has its own weights, and a look-up in the
// table of products would touch 32 cache lines. With up to four terms, a product is instead one
// conflict-free look-up of the activation's terms and one dp4a.
#include "cuda/launch.cuh"
#include "cuda/stages.h"
#include "cuda/tail.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = kCodes, kRows = 4;  // A thread takes four channels of four rows at a time.

struct DepthwiseGrid {
  const FactorData* factors;
  Divisor quartets;  // of channels, in a block
  bool has_x_offset;
};

struct Shared {
  uint32_t x_terms[kCodes][kWarp];  // a copy for each lane
  int32_t x_offsets[kCodes];
  uint4 w_terms[kDepthwiseTaps][kWarp];
};

// blockIdx.y picks the channels. With kHasRowSums, the codes of x have offsets or meet a zero
// point.
template <bool kHasRowSums>
__global__ __launch_bounds__(kThreads,
                             2) void depthwise_kernel(const __grid_constant__ Problem p,
                                                      const __grid_constant__ DepthwiseGrid grid,
                                                      const __grid_constant__ Tail tail) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const FactorData& factors = *grid.factors;
  const auto terms_of = [&](int operand, int code) {
    return __ldg(reinterpret_cast<const uint32_t*>(factors.terms[operand][0]) + code);
  };
  const uint32_t own_terms = terms_of(kX, threadIdx.x);
#pragma unroll
  for (int i = 0; i < kWarp; ++i)
    shared.x_terms[threadIdx.x][(i + threadIdx.x) % kWarp] = own_terms;
  shared.x_offsets[threadIdx.x] = factors.offsets[kX][threadIdx.x];

  const auto [slot, quartet] = grid.quartets.divide(threadIdx.x);
  const int slots = kThreads / grid.quartets.value();
  const int channel = 4 * (blockIdx.y * grid.quartets.value() + quartet);
  const bool is_active = slot < slots && channel < p.groups;
  const OperandParams &rows = p.epilogue.rows, &columns = p.epilogue.columns;
  RowParams<uint32_t> weights[4];
  if (is_active) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      RowSums totals{};
#pragma unroll 3
      for (int tap = 0; tap < p.window.taps; ++tap) {
        const uint8_t code = __ldg(p.w.of_group<uint8_t>(channel + c) + tap);
        if (slot == 0)
          reinterpret_cast<uint32_t*>(&shared.w_terms[tap][quartet])[c] = terms_of(kW, code);
        totals.code_sum += columns.format.is_signed ? static_cast<int8_t>(code) : code;
        totals.table_offset += __ldg(factors.offsets[kW] + code);
      }
      weights[c] = columns.params<uint32_t>(channel + c, 0, totals);
    }
  }
  __syncthreads();
  if (!is_active) return;

  const Quantiser quantiser = tail.quantiser();
  const uint8_t* x = static_cast<const uint8_t*>(p.x.data) + channel;
  const auto* table = reinterpret_cast<const char*>(shared.x_terms);
#pragma unroll 1
  for (int first = (blockIdx.x * slots + slot) * kRows; first < p.rows;
       first += gridDim.x * slots * kRows) {
    int starts[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      starts[r] = p.window.first_pixel(min(first + r, p.rows - 1)) * p.groups;
    int sums[kRows][4] = {}, code_sums[kRows][4] = {};
#pragma unroll 3
    for (int tap = 0; tap < p.window.taps; ++tap) {
      const uint8_t* own = x + p.window.tap_pixel(tap) * p.groups;
      const auto w = bit_cast<Vector<int, 4>>(shared.w_terms[tap][quartet]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint32_t codes = __ldg(reinterpret_cast<const uint32_t*>(own + starts[r]));
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const uint32_t at = __dp4a(codes, 128U << 8 * c, threadIdx.x % kWarp * 4);
          sums[r][c] = __dp4a(*reinterpret_cast<const int*>(table + at), w[c], sums[r][c]);
          if constexpr (kHasRowSums) {
            const uint8_t code = codes >> 8 * c;
            if (grid.has_x_offset) sums[r][c] += shared.x_offsets[code];
            code_sums[r][c] += rows.format.is_signed ? static_cast<int8_t>(code) : code;
          }
        }
      }
    }

    Runs<kRows, 4> runs;
    float values[kRows * 4];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto row = rows.params<uint32_t>(channel, min(first + r, p.rows - 1), RowSums{});
      runs.starts[r] = first + r < p.rows ? row.index : -1;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        RowParams<uint32_t> own = row;
        own.code_sum += code_sums[r][c];
        values[4 * r + c] = real_output(static_cast<uint32_t>(sums[r][c]), own, weights[c]);
      }
    }
    runs.apply(tail, quantiser, values);
  }
}

}  // namespace

void depthwise(const Problem& p, const Multiplier& multiplier, const Tail& tail,
               const Device& device) {
  const int quartets = p.groups / 4, slices = ceil_div(quartets, kWarp);
  const DepthwiseGrid grid{&multiplier.table().factors, ceil_div(quartets, slices),
                           multiplier.spec.table.factors.has_x_offset};
  // Blocks stay resident, since each fills a table first.
  const int wanted = ceil_div(p.rows, kThreads / grid.quartets.value() * kRows);
  const dim3 blocks(lesser(wanted, greater(2 * device.processors / slices, 1)), slices);
  const bool has_row_sums = grid.has_x_offset || p.epilogue.columns.has_zero_point;
  launch({"depthwise kernel", blocks, kThreads, sizeof(Shared)},
         has_row_sums ? depthwise_kernel<true> : depthwise_kernel<false>, p, grid, tail);
}

}  // namespace approx::cuda
