#include "cuda/function_kernels.cuh"
#include "cuda/functions.h"
#include "cuda/launch.cuh"

namespace approx::cuda {
namespace {

struct CodeLines {
  Codes codes;
  Window window;
  Divisor count, channels;
  int total;     // in all groups
  int lanes;     // that share a line
  int sign_bit;  // 0 for unsigned codes
  RowSums* out;
};

// Sums the 16-bit codes of each line, for the other side's zero point.
__global__ __launch_bounds__(kFunctionThreads) void code_sums_kernel(
    const __grid_constant__ CodeLines a) {
  const int index = blockIdx.x * (kFunctionThreads / a.lanes) + threadIdx.x / a.lanes;
  const int lane = threadIdx.x % a.lanes, block = a.codes.block;
  const auto [group, line] = a.count.divide(min(index, a.total - 1));
  const uint16_t* codes = a.codes.of_group<uint16_t>(group) + a.window.first_pixel(line) * block;
  int64_t sum = 0;
#pragma unroll 4
  for (int k = lane; k < a.window.taps * a.channels.value(); k += a.lanes) {
    const auto [tap, channel] = a.channels.divide(k);
    sum += (codes[a.window.tap_pixel(tap) * block + channel] ^ a.sign_bit) - a.sign_bit;
  }
  sum = warp_sum(sum, a.lanes);
  if (lane == 0 && index < a.total) a.out[index] = {sum, 0};
}

void add_code_sums(const Problem& p, const Codes& codes, const Window& window, OperandParams& side,
                   RowSums* out) {
  int lanes = 1;
  while (lanes < kWarp && lanes * 16 < p.depth()) lanes *= 2;
  const CodeLines lines{codes,
                        window,
                        side.count,
                        p.channels,
                        p.groups * side.count,
                        lanes,
                        side.format.is_signed ? 0x8000 : 0,
                        out};
  const unsigned blocks = ceil_div(lines.total, kFunctionThreads / lanes);
  launch({"code sums kernel", blocks, kFunctionThreads}, code_sums_kernel, lines);
  side.sums = out;
}

}  // namespace

void run_function(const Problem& p, const Plan& plan, void* scratch, const void* kernel,
                  const void* functor) {
  Stage stage{p};
  auto* sums = static_cast<RowSums*>(scratch);
  if (p.epilogue.columns.has_zero_point) {
    add_code_sums(p, p.x, p.window, stage.epilogue.rows, sums);
    sums += int64_t{p.groups} * p.rows;
  }
  if (p.epilogue.rows.has_zero_point) {
    add_code_sums(p, p.w, Window::consecutive(p.window.taps), stage.epilogue.columns, sums);
  }

  const int tile = greater(plan.tile, 1), outputs = p.groups * p.rows * p.columns;
  const int row_tiles = ceil_div(p.rows, tile), column_tiles = ceil_div(p.columns, tile);
  FunctionGrid grid{{p.rows, p.columns, p.padded_channels / plan.alignment, tile},
                    {row_tiles, column_tiles, p.channels}};
  void* arguments[] = {&stage, &grid, const_cast<void*>(functor)};
  const auto run = [&](const char* name, unsigned blocks) {
    launch_erased({name, blocks, kFunctionThreads}, kernel, arguments);
  };
  if (plan.kernel == Kernel::Tiled) return run("tiled kernel", p.groups * row_tiles * column_tiles);
  if (plan.kernel == Kernel::Direct) {
    return run("direct kernel", ceil_div(outputs, kFunctionThreads));
  }
  run("reduce kernel", lesser(ceil_div(outputs, kFunctionThreads / kWarp / tile), 1 << 20));
}

}  // namespace approx::cuda
