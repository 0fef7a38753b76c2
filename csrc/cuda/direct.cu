// The direct kernel's host wrappers, and its form for 8-bit tables.
//
// A look-up is so cheap that direct.cuh would spend most of its instructions on addresses. So here
// a thread sums eight rows, which share each weight and each tap's offset. A block works on one
// column, so at each k all its lanes read the same row of the table. The codes of x are planar
// (NCHW), so its lanes read neighbouring bytes. Functors cannot share this form as it is: it walks
// K channel by channel, which would change the rounding of their float sums.
#include "cuda/direct.cuh"
#include "cuda/launch_functor.cuh"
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
__device__ __noinline__ RowParams<Sum> params_of(const OperandParams& side, int group, int i) {
  return side.params<Sum>(group, i, RowSums{});
}

// Adds the value of a code, which is given as its bit pattern. With 32-bit sums that is one
// instruction for either sign.
template <bool kIsSigned, class Sum>
__device__ __forceinline__ Sum add_code(Sum sum, uint32_t code) {
  if constexpr (!kIsSigned) {
    return sum + code;
  } else if constexpr (sizeof(Sum) == 4) {
    return __dp4a(static_cast<int>(code), 1, static_cast<int>(sum));
  } else {
    return sum + static_cast<int8_t>(code);
  }
}

template <class Sum, bool kHasZeroPoints, bool kXIsSigned = false, bool kWIsSigned = false>
__global__ __launch_bounds__(kThreads,
                             12) void direct_table_kernel(const __grid_constant__ Problem p,
                                                          Blocks blocks, const int32_t* by_weight) {
  const auto [rest, column] = blocks.columns.divide(blockIdx.x);
  const auto [tile, group] = blocks.groups.divide(rest);
  const int first_row = tile * kRowsPerBlock + threadIdx.x;
  const auto row = [&](int r) { return min(first_row + r * kThreads, p.rows - 1); };

  uint32_t pixels[kRowsPerThread];
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) pixels[r] = p.window.first_pixel(row(r));
  const uint8_t* w = p.w.of_group<uint8_t>(group) + column * p.padded_depth();

  Sum sums[kRowsPerThread] = {}, x_codes[kRowsPerThread] = {}, w_codes = 0;
#pragma unroll 1
  for (int channel = 0; channel < p.channels; ++channel) {
#pragma unroll 1
    for (int tap = 0; tap < p.window.taps; ++tap) {
      const uint32_t weight = __ldg(w + (tap * p.channels + channel));
      const int32_t* products = by_weight + weight * kCodes;
      const uint8_t* x =
          p.x.of_group<uint8_t>(group) + (channel * p.x.pixels + p.window.tap_pixel(tap));
      if (kHasZeroPoints) w_codes = add_code<kWIsSigned>(w_codes, weight);
#pragma unroll
      for (int r = 0; r < kRowsPerThread; ++r) {
        const uint32_t code = load_code(x, pixels[r]);
        sums[r] += load_product(products, code);
        if (kHasZeroPoints) x_codes[r] = add_code<kXIsSigned>(x_codes[r], code);
      }
    }
  }

  const OperandParams &rows = p.epilogue.rows, &columns = p.epilogue.columns;
  const auto own = columns.params<Sum>(group, column, {static_cast<int64_t>(w_codes), 0});
  const auto first = rows.params<Sum>(group, row(0), RowSums{});
  p.epilogue.with_store<Sum>([&](const auto& store) {
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      if (first_row + r * kThreads >= p.rows) break;
      RowParams<Sum> line = first;  // Rows that share a scale differ in little.
      if (rows.scales.image_stride != 0) line = params_of<Sum>(rows, group, row(r));
      line.index = rows.index(group, row(r));
      line.code_sum += x_codes[r];
      store(p.epilogue.narrowed(sums[r], line.table_offset, own.table_offset), line, own);
    }
  });
}

template <class Sum>
auto with_zero_points(const Epilogue& epilogue) {
  const bool w_is_signed = epilogue.columns.format.is_signed;
  if (epilogue.rows.format.is_signed) {
    return w_is_signed ? direct_table_kernel<Sum, true, true, true>
                       : direct_table_kernel<Sum, true, true, false>;
  }
  return w_is_signed ? direct_table_kernel<Sum, true, false, true> : direct_table_kernel<Sum, true>;
}

}  // namespace

void direct_table(const Problem& p, const TableData& table, bool has_int64_sums) {
  const auto kernel = has_int64_sums                 ? with_zero_points<int64_t>(p.epilogue)
                      : p.epilogue.has_zero_points() ? with_zero_points<uint32_t>(p.epilogue)
                                                     : direct_table_kernel<uint32_t, false>;
  const unsigned blocks = p.groups * p.columns * ceil_div(p.rows, kRowsPerBlock);
  launch({"direct kernel", blocks, kThreads}, kernel, p, Blocks{p.columns, p.groups},
         table.products[kW][0]);
}

void direct(const Stage& p, const Multiplier& multiplier) {
  const unsigned blocks = ceil_div(p.groups * p.rows * p.columns, kDirectThreads);
  launch_functor({"direct kernel", blocks, kDirectThreads}, p,
                 DirectGrid{p.rows, p.columns, p.channels}, multiplier, CompiledKernel::Direct,
                 [](auto functor) { return direct_kernel<decltype(functor)>; });
}

}  // namespace approx::cuda
