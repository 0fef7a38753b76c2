// Sums the 16-bit codes of each row of an operand, for the other operand's zero point, and the
// offsets of their limbs.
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
  CodeSumsRequest request;
};

__global__ __launch_bounds__(kThreads) void code_sums_kernel(const __grid_constant__ CodeRows a) {
  const int index = blockIdx.x * (kThreads / a.lanes) + threadIdx.x / a.lanes;
  const int lane = threadIdx.x % a.lanes, block = a.codes.block;
  const auto [group, row] = a.count.divide(min(index, a.total - 1));
  const uint16_t* codes = a.codes.of_group<uint16_t>(group) + a.window.first_pixel(row) * block;
  const int64_t* offsets = a.request.offsets;
  RowSums sums{};
#pragma unroll 4
  for (int k = lane; k < a.window.taps * a.channels.value(); k += a.lanes) {
    const auto [tap, channel] = a.channels.divide(k);
    const int code = codes[a.window.tap_pixel(tap) * block + channel];
    sums.code_sum += (code ^ a.sign_bit) - a.sign_bit;
    if (offsets) sums.table_offset += __ldg(offsets + (code & ((1 << a.request.bits) - 1)));
  }
  sums = {warp_sum(sums.code_sum, a.lanes), warp_sum(sums.table_offset, a.lanes)};
  if (lane == 0 && index < a.total) a.request.out[index] = sums;
}

void add_code_sums(const Problem& p, const Codes& codes, const Window& window,
                   OperandParams& operand, CodeSumsRequest request) {
  if (!request.out) return;
  int lanes = 1;
  while (lanes < kWarp && lanes * 16 < p.depth()) lanes *= 2;
  const CodeRows rows{codes,
                      window,
                      operand.count,
                      p.channels,
                      p.groups * operand.count,
                      lanes,
                      operand.format.is_signed ? 0x8000 : 0,
                      request};
  const unsigned blocks = ceil_div(rows.total, kThreads / lanes);
  launch({"code sums kernel", blocks, kThreads}, code_sums_kernel, rows);
  operand.sums = request.out;
}

}  // namespace

Problem with_code_sums(const Problem& p, CodeSumsRequest rows, CodeSumsRequest columns) {
  Problem summed = p;
  add_code_sums(p, p.x, p.window, summed.epilogue.rows, rows);
  add_code_sums(p, p.w, Window::consecutive(p.window.taps), summed.epilogue.columns, columns);
  return summed;
}

}  // namespace approx::cuda
