// The direct kernel, for depthwise convolutions and other groups too small to fill a tile.
//
// A block works on one column, so at each k all its lanes read the same row of the table. The codes
// of x lie in planes, one to a channel, so its lanes read neighbouring bytes.
#include "cuda/launch.cuh"
#include "cuda/stages.h"

namespace approx::cuda {
namespace {

constexpr int kThreads = 64, kRowsPerThread = 8, kRowsPerBlock = kThreads * kRowsPerThread;

// Blocks run over columns and groups first, so that a wave fills whole sectors even when channels
// are last in the output.
struct Blocks {
  Divisor columns, groups;
};

// Two instructions each. Left to itself, the compiler spends four on the address alone.
__device__ __forceinline__ uint32_t load_code(const uint8_t* codes, uint32_t index) {
  uint32_t code;
  asm("{.reg .u64 at; mad.wide.u32 at, %2, 1, %1; ld.global.nc.u8 %0, [at];}"
      : "=r"(code)
      : "l"(codes), "r"(index));
  return code;
}

__device__ __forceinline__ int32_t load_product(const int32_t* products, uint32_t code) {
  int32_t product;
  asm("{.reg .u64 at; mad.wide.u32 at, %2, 4, %1; ld.global.nc.s32 %0, [at];}"
      : "=r"(product)
      : "l"(products), "r"(code));
  return product;
}

// Not inlined, since it is rare and would otherwise be compiled for every row and dtype.
template <class Sum>
__device__ __noinline__ RowParams<Sum> params_of(const OperandParams& side, int group, int i,
                                                 RowSums sums) {
  return side.params<Sum>(group, i, sums);
}

template <class Sum, bool kHasZeroPoints>
__global__ __launch_bounds__(kThreads, 12) void direct_kernel(const __grid_constant__ Problem p,
                                                              Blocks blocks,
                                                              const int32_t* by_weight) {
  const auto [rest, column] = blocks.columns.divide(blockIdx.x);
  const auto [tile, group] = blocks.groups.divide(rest);
  const int first_row = tile * kRowsPerBlock + threadIdx.x;
  const auto row = [&](int r) { return min(first_row + r * kThreads, p.rows - 1); };

  uint32_t pixels[kRowsPerThread];
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) pixels[r] = p.window.first_pixel(row(r));
  const uint8_t* w = p.w.of_group<uint8_t>(group) + column * p.padded_depth();

  // Flipping the sign bit of a two's complement code adds 128 to it, and makes it unsigned.
  const OperandParams &rows = p.epilogue.rows, &columns = p.epilogue.columns;
  const int x_flip = rows.format.is_signed ? 128 : 0, w_flip = columns.format.is_signed ? 128 : 0;
  Sum sums[kRowsPerThread] = {}, x_codes[kRowsPerThread] = {}, w_codes = 0;
#pragma unroll 1
  for (int channel = 0; channel < p.channels; ++channel) {
#pragma unroll 1
    for (int tap = 0; tap < p.window.taps; ++tap) {
      const uint32_t weight = __ldg(w + (tap * p.channels + channel));
      const int32_t* products = by_weight + weight * kCodes;
      const uint8_t* x =
          p.x.of_group<uint8_t>(group) + (channel * p.x.pixels + p.window.tap_pixel(tap));
      if (kHasZeroPoints) w_codes += weight ^ w_flip;
#pragma unroll
      for (int r = 0; r < kRowsPerThread; ++r) {
        const uint32_t code = load_code(x, pixels[r]);
        sums[r] += load_product(products, code);
        if (kHasZeroPoints) x_codes[r] += code ^ x_flip;
      }
    }
  }

  const int64_t depth = kHasZeroPoints ? p.depth() : 0;
  const auto own =
      columns.params<Sum>(group, column, {static_cast<int64_t>(w_codes) - depth * w_flip, 0});
  const RowSums unflip{-depth * x_flip, 0};
  const auto first = rows.params<Sum>(group, row(0), unflip);
  p.epilogue.with_store<Sum>([&](const auto& store) {
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      if (first_row + r * kThreads >= p.rows) break;
      RowParams<Sum> line = first;  // Rows that share a range differ in little.
      if (rows.ranges.image_stride != 0) line = params_of<Sum>(rows, group, row(r), unflip);
      line.index = rows.index(group, row(r));
      line.code_sum += x_codes[r];
      store(sums[r], line, own);
    }
  });
}

}  // namespace

void direct(const Problem& p, const Multiplier& multiplier, bool has_int64_sums) {
  const auto kernel = has_int64_sums                 ? direct_kernel<int64_t, true>
                      : p.epilogue.has_zero_points() ? direct_kernel<uint32_t, true>
                                                     : direct_kernel<uint32_t, false>;
  const unsigned blocks = p.groups * p.columns * ceil_div(p.rows, kRowsPerBlock);
  launch({"direct kernel", blocks, kThreads}, kernel, p, Blocks{p.columns, p.groups},
         multiplier.table().products[kW][0]);
}

}  // namespace approx::cuda
