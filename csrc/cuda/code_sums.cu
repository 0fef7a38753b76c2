// Sums the 16-bit codes of each row of an operand, for the other operand's zero point.
#include "cuda/launch.cuh"
#include "cuda/stages.h"
#include "cuda/vector.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256;

struct CodeRows {
  Codes codes;
  Window window;
  Divisor count, channels;
  int total;     // in all groups
  int lanes;     // that share a row
  int sign_bit;  // 0 for unsigned codes
  RowSums* out;
};

__global__ __launch_bounds__(kThreads) void code_sums_kernel(const __grid_constant__ CodeRows a) {
  const int index = blockIdx.x * (kThreads / a.lanes) + threadIdx.x / a.lanes;
  const int lane = threadIdx.x % a.lanes, block = a.codes.block;
  const auto [group, row] = a.count.divide(min(index, a.total - 1));
  const uint16_t* codes = a.codes.of_group<uint16_t>(group) + a.window.first_pixel(row) * block;
  int64_t sum = 0;
#pragma unroll 4
  for (int k = lane; k < a.window.taps * a.channels.value(); k += a.lanes) {
    const auto [tap, channel] = a.channels.divide(k);
    sum += (codes[a.window.tap_pixel(tap) * block + channel] ^ a.sign_bit) - a.sign_bit;
  }
  sum = warp_sum(sum, a.lanes);
  if (lane == 0 && index < a.total) a.out[index] = {sum, 0};
}

void add_code_sums(const Problem& p, const Codes& codes, const Window& window,
                   OperandParams& operand, RowSums* out) {
  int lanes = 1;
  while (lanes < kWarp && lanes * 16 < p.depth()) lanes *= 2;
  const CodeRows rows{codes,
                      window,
                      operand.count,
                      p.channels,
                      p.groups * operand.count,
                      lanes,
                      operand.format.is_signed ? 0x8000 : 0,
                      out};
  const unsigned blocks = ceil_div(rows.total, kThreads / lanes);
  launch({"code sums kernel", blocks, kThreads}, code_sums_kernel, rows);
  operand.sums = out;
}

}  // namespace

Problem with_code_sums(const Problem& p, RowSums* out) {
  Problem summed = p;
  if (p.epilogue.columns.has_zero_point) {
    add_code_sums(p, p.x, p.window, summed.epilogue.rows, out);
    out += int64_t{p.groups} * p.rows;
  }
  if (p.epilogue.rows.has_zero_point) {
    add_code_sums(p, p.w, Window::consecutive(p.window.taps), summed.epilogue.columns, out);
  }
  return summed;
}

}  // namespace approx::cuda
