// Sums over the codes of each row and column, for zero points and for the offsets of factors.
#include "cuda/launch.cuh"
#include "cuda/stages.h"
#include "cuda/vector.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = kCodes, kCount = 8, kInFlight = 4;

struct Lines {
  SumsRequest request;
  Codes codes;
  Window window;
  Divisor count;
  int total;  // in all groups
  bool is_signed;
};

// A few lanes share a line. blockIdx.y picks the rows or the columns.
struct Arguments {
  Lines sides[2];
  Divisor vectors_per_tap;
  int channels, lanes;
};

// A copy of the offsets for each lane, so that no look-up conflicts.
using OffsetTable = int32_t[kCodes][kWarp];

template <class Word>
__device__ __forceinline__ int sum_bytes(uint2 words) {
  constexpr Word kOnes = 0x01010101;
  return __dp4a(static_cast<Word>(words.x), kOnes,
                __dp4a(static_cast<Word>(words.y), kOnes, Word{0}));
}

template <bool kHasOffsets>
__device__ __forceinline__ RowSums sum_line(const Arguments& a, const Lines& side,
                                            const OffsetTable& offsets, int index) {
  const auto [group, line] = side.count.divide(index);
  const int block = side.codes.block, vectors = side.window.taps * a.vectors_per_tap.value();
  const int vector_stride = block == kCount ? side.codes.pixels * kCount : kCount;
  const uint8_t* codes =
      side.codes.of_group<uint8_t>(group) + side.window.first_pixel(line) * block;
  const auto* table = reinterpret_cast<const char*>(offsets);

  RowSums sums{};
  for (int first = threadIdx.x & (a.lanes - 1); first < vectors; first += kInFlight * a.lanes) {
    uint64_t bytes[kInFlight];
    int spare[kInFlight];  // codes past the last channel, which count as code 0 at first
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int v = min(first + i * a.lanes, vectors - 1);
      const auto [tap, vector] = a.vectors_per_tap.divide(v);
      bytes[i] = __ldg(reinterpret_cast<const uint64_t*>(
          codes + (side.window.tap_pixel(tap) * block + vector * vector_stride)));
      spare[i] = max((vector + 1) * kCount - a.channels, 0);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * a.lanes >= vectors) break;
      const auto words = bit_cast<uint2>(bytes[i] << 8 * spare[i]);
      sums.code_sum += side.is_signed ? sum_bytes<int>(words) : sum_bytes<unsigned>(words);
      if constexpr (kHasOffsets) {
#pragma unroll
        for (int j = 0; j < kCount; ++j) {
          const uint32_t at =
              __dp4a(j < 4 ? words.x : words.y, 128U << j % 4 * 8, threadIdx.x % kWarp * 4);
          sums.table_offset += *reinterpret_cast<const int32_t*>(table + at);
        }
        if (spare[i] != 0) sums.table_offset -= int64_t{spare[i]} * offsets[0][0];
      }
    }
  }
  return {warp_sum(sums.code_sum, a.lanes), kHasOffsets ? warp_sum(sums.table_offset, a.lanes) : 0};
}

__device__ __forceinline__ void sum_side(const Arguments& a, const Lines& side,
                                         OffsetTable& offsets) {
  const int lines = kThreads / a.lanes, own = threadIdx.x / a.lanes;
  if (blockIdx.x * lines >= side.total) return;
  const bool has_offsets = side.request.offsets != nullptr;
  if (has_offsets) {
    const int32_t offset = side.request.offsets[threadIdx.x];
    for (int i = 0; i < kWarp; ++i) offsets[threadIdx.x][(i + threadIdx.x) % kWarp] = offset;
    __syncthreads();
  }
  for (int first = blockIdx.x * lines; first < side.total; first += gridDim.x * lines) {
    const int index = min(first + own, side.total - 1);
    const RowSums sums = has_offsets ? sum_line<true>(a, side, offsets, index)
                                     : sum_line<false>(a, side, offsets, index);
    if (threadIdx.x == own * a.lanes && first + own == index) side.request.out[index] = sums;
  }
}

__global__ __launch_bounds__(kThreads,
                             4) void row_sums_kernel(const __grid_constant__ Arguments a) {
  __shared__ OffsetTable offsets;
  // Two copies of the code read their arguments from fixed places.
  if (blockIdx.y == 0) {
    sum_side(a, a.sides[0], offsets);
  } else {
    sum_side(a, a.sides[1], offsets);
  }
}

}  // namespace

void row_sums(const Problem& p, SumsRequest rows, SumsRequest columns) {
  constexpr int kMostBlocks = 2048;
  const int row_total = rows.out ? p.groups * p.rows : 0;
  const int column_total = columns.out ? p.groups * p.columns : 0;
  const int vectors_per_tap = ceil_div(p.channels, kCount);
  int lanes = 1;
  while (lanes < kWarp && lanes * 2 * kInFlight <= vectors_per_tap * p.window.taps / 2) lanes *= 2;
  const Arguments arguments{
      {{rows, p.x, p.window, p.rows, row_total, p.epilogue.rows.format.is_signed},
       {columns, p.w, Window::consecutive(p.window.taps), p.columns, column_total,
        p.epilogue.columns.format.is_signed}},
      vectors_per_tap,
      p.channels,
      lanes};
  const int wanted = ceil_div(greater(row_total, column_total), kThreads / lanes);
  launch({"row sums kernel", dim3(lesser(wanted, kMostBlocks), 2), kThreads}, row_sums_kernel,
         arguments);
}

}  // namespace approx::cuda
