// The ordered kernels: sums that pass through a modelled adder, one step of K after another. They
// are templates over the multiplier's functor and the adder, and sum the codes for zero points by
// themselves. The codes have their channels last, without padding.
#pragma once

#include "accumulator/products.h"
#include "accumulator/reduction.h"
#include "cuda/vector.cuh"

namespace approx::cuda {

constexpr int kOrderedThreads = 256;

struct OrderedGrid {
  Divisor rows, columns;  // of tiles, or for the direct kernel of outputs
  Schedule schedule;
  Dtype code_dtype;
};

// The epilogue's type for an adder's sums.
template <class Sum>
struct TotalOf {
  using Type = Sum;
};

template <>
struct TotalOf<int32_t> {
  using Type = uint32_t;
};

// Any built-in adder of integers, chosen at run time.
struct AnyIntegerAdder {
  using Sum = int64_t;

  Accumulator accumulator;

  template <int kLanes>
  __device__ __forceinline__ void add(const Sum (&s)[kLanes], Sum (&p)[kLanes]) const {
    visit_integer_adder<Sum>(accumulator, [&](const auto& adder) { add_lanes(adder, s, p); });
  }

  __device__ __forceinline__ Sum join(Sum total, Sum chunk) const {
    if (accumulator.kind != AdderKind::Float) return total + chunk;
    return RoundedIntegerAdder(accumulator).join(total, chunk);
  }
};

// The codes of one group. A functor on 16-bit codes also takes bytes, and one on floats any dtype.
template <class Code>
class CodeReader {
 public:
  __device__ CodeReader(const Codes& codes, int group, Dtype dtype)
      : data_(static_cast<const char*>(codes.data) + group * codes.group_stride * size_of(dtype)),
        dtype_(dtype) {}

  __device__ __forceinline__ Code operator[](uint32_t i) const {
    if constexpr (sizeof(Code) == 4) {
      if (dtype_ != Dtype::Float32) return load_real<float>(data_, dtype_, i);
    } else if (sizeof(Code) == 1 || dtype_ == Dtype::Int8) {
      return __ldg(reinterpret_cast<const uint8_t*>(data_) + i);
    }
    return __ldg(reinterpret_cast<const Code*>(data_) + i);
  }

 private:
  const char* data_;
  Dtype dtype_;
};

// A code's sign bit, if it has one: its value is (code ^ bit) - bit.
__device__ __forceinline__ int sign_bit(const OperandParams& side, Dtype dtype) {
  return !side.format.is_signed ? 0 : dtype == Dtype::Int8 ? 0x80 : 0x8000;
}

template <class Total>
__device__ __forceinline__ void store_ordered(const Problem& p, Total sum,
                                              const RowParams<Total>& a,
                                              const RowParams<Total>& b) {
  if constexpr (sizeof(Total) == 8) {
    if (p.accumulator.kind == AdderKind::Float && !RoundedIntegerAdder::is_finite(sum)) {
      return store_overflow(p.epilogue, sum, a, b);
    }
  }
  p.epilogue.store(sum, a, b);
}

// A thread to an output, for depthwise convolutions and other groups too small to fill a tile.
template <class Functor, class Adder>
__global__ __launch_bounds__(kOrderedThreads) void ordered_direct_kernel(
    const __grid_constant__ Problem p, const __grid_constant__ OrderedGrid grid, Functor functor,
    Adder adder) {
  using Sum = typename Adder::Sum;
  const Schedule& schedule = grid.schedule;
  const int output = blockIdx.x * kOrderedThreads + threadIdx.x;
  if (output >= p.groups * p.rows * p.columns) return;
  const auto [rest, row] = grid.rows.divide(output);
  const auto [group, column] = grid.columns.divide(rest);
  const CodeReader<typename Functor::Code> xs(p.x, group, grid.code_dtype),
      ws(p.w, group, grid.code_dtype);
  const int first_pixel = p.window.first_pixel(row);
  const int x_sign = sign_bit(p.epilogue.rows, grid.code_dtype);
  const int w_sign = sign_bit(p.epilogue.columns, grid.code_dtype);

  Reduction<Sum, 1> reduction;
  reduction.start();
  Sum total = 0;
  RowSums x_sums{}, w_sums{};
  for (int k = 0, chunk_end = schedule.chunk; k < schedule.steps; ++k) {
    const auto [tap, channel] = schedule.place(k);
    const auto x = xs[(first_pixel + p.window.tap_pixel(tap)) * p.channels + channel];
    const auto w = ws[(column * p.window.taps + tap) * p.channels + channel];
    if constexpr (!SumTraits<Sum>::kIsFloat) {
      x_sums.code_sum += k < schedule.depth ? (x ^ x_sign) - x_sign : 0;
      w_sums.code_sum += k < schedule.depth ? (w ^ w_sign) - w_sign : 0;
    }
    Sum products[1] = {multiply_codes(functor, x, w)};
    reduction.add(adder, schedule, k, products);
    if (k + 1 != chunk_end) continue;
    reduction.finish_chunk(adder, &total);
    chunk_end = schedule.next_chunk_end(chunk_end);
  }
  store_ordered(p, total, p.epilogue.rows.params<Sum>(group, row, x_sums),
                p.epilogue.columns.params<Sum>(group, column, w_sums));
}

// A thread's sums in the tiled kernel, for any adder and any schedule. ordered_chains.cuh has a
// faster kind, with the same members.
template <class Adder>
struct GeneralSums {
  static constexpr int kRows = 4, kColumns = 2;
  using Sum = typename Adder::Sum;

  Reduction<Sum, kRows * kColumns> reduction;

  __device__ __forceinline__ explicit GeneralSums(const Adder& /*adder*/) { reduction.start(); }

  // Takes steps [k, end). load(k) gives the thread's operands of one, as .x and .w.
  template <class Functor, class Load>
  __device__ __forceinline__ void add(const Functor& functor, const Adder& adder,
                                      const Schedule& schedule, int k, int end, const Load& load) {
#pragma unroll 1
    for (; k < end; ++k) {
      const auto operands = load(k);
      Sum products[kRows * kColumns];
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        products[i] = functor(operands.x[i / kColumns], operands.w[i % kColumns]);
      }
      reduction.add(adder, schedule, k, products);
    }
  }

  __device__ __forceinline__ void finish_chunk(const Adder& adder, Sum* totals) {
    reduction.finish_chunk(adder, totals);
  }
};

// A block decodes a few codes of each row and column into shared memory, while the next ones are on
// their way. The lanes of a warp share their rows, so a look-up stays within one row of a table.
template <class Functor, class Adder, class Sums>
class OrderedTile {
  using Code = typename Functor::Code;
  using Operand = typename Functor::Operand;
  using Sum = typename Adder::Sum;
  using Total = typename TotalOf<Sum>::Type;

  static constexpr int kOwn = Sums::kRows * Sums::kColumns;
  // A thread fetches one k of kFetches lines. The rows come first among the lines.
  static constexpr int kStep = 8, kLinesAtOnce = kOrderedThreads / kStep;
  static constexpr bool kIsFloat = SumTraits<Sum>::kIsFloat;

 public:
  static constexpr int kRows = kOrderedThreads / kWarp * Sums::kRows;
  static constexpr int kColumns = kWarp * Sums::kColumns;

  __device__ __forceinline__ static void run(const Problem& p, const OrderedGrid& grid,
                                             const Functor& functor, const Adder& adder) {
    __shared__ union {
      Staging staging;
      RowParams<Total> lines[kLines];
    } shared;
    const auto columns = grid.columns.divide(blockIdx.x);
    const auto rows = grid.rows.divide(columns.quotient);
    const int group = rows.quotient, row = rows.remainder * kRows;
    const int column = columns.remainder * kColumns;

    // Thread i looks after line i. Lines past the end repeat the last one, and reach no output.
    const int thread = threadIdx.x;
    const bool is_row = thread < kRows;
    const auto own_line = [&] {
      return is_row ? min(row + thread, p.rows - 1) : min(column + thread - kRows, p.columns - 1);
    };
    if (thread < kLines) {
      const int pixel = is_row ? p.window.first_pixel(own_line()) : own_line() * p.window.taps;
      shared.staging.starts[thread] = pixel * p.channels;
      shared.staging.code_sums[thread] = 0;
    }
    __syncthreads();

    // An address that escapes keeps these in local memory, which leaves the registers to the sums.
    alignas(16) Sum storage[kOwn] = {};
    Sum* totals = storage;
    asm volatile("" : "+l"(totals)::"memory");
    add_products(p, grid, functor, adder, group, shared.staging, totals);

    const RowSums code_sum{thread < kLines ? shared.staging.code_sums[thread] : 0, 0};
    __syncthreads();
    if (thread < kLines) {
      const OperandParams& side = is_row ? p.epilogue.rows : p.epilogue.columns;
      shared.lines[thread] = side.params<Total>(group, own_line(), code_sum);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < kOwn; ++i) {
      const int r = thread / kWarp * Sums::kRows + i / Sums::kColumns;
      const int c = thread % kWarp + i % Sums::kColumns * kWarp;
      if (row + r >= p.rows || column + c >= p.columns) continue;
      store_ordered(p, static_cast<Total>(totals[i]), shared.lines[r], shared.lines[kRows + c]);
    }
  }

 private:
  static constexpr int kLines = kRows + kColumns, kFetches = kLines / kLinesAtOnce;
  static_assert(kLines <= kOrderedThreads && kRows % kLinesAtOnce == 0);

  struct Operands {
    Vector<Operand, Sums::kRows> x;
    Vector<Operand, Sums::kColumns> w;
  };

  // The spare operands spread the values of k, which neighbouring lanes write, over the banks.
  struct Staging {
    alignas(16) Operand operands[kStep][kLines + 16 / sizeof(Operand)];
    Vector<uint16_t, kStep> codes[kLines];
    int64_t code_sums[kLines];
    int starts[kLines];
  };

  // The line whose operand is staged at a position. A lane reads adjacent positions, and owns every
  // 32nd column, so that a warp writes adjacent outputs.
  __device__ __forceinline__ static int line_at(int position) {
    const int c = position - kRows;
    return c < 0 ? position : kRows + c / Sums::kColumns + c % Sums::kColumns * kWarp;
  }

  __device__ __forceinline__ static void add_products(const Problem& p, const OrderedGrid& grid,
                                                      const Functor& functor, const Adder& adder,
                                                      int group, Staging& staging, Sum* totals) {
    const Schedule& schedule = grid.schedule;
    const CodeReader<Code> xs(p.x, group, grid.code_dtype), ws(p.w, group, grid.code_dtype);
    const int thread = threadIdx.x, own_k = thread % kStep;
    const auto position = [](int i) -> int { return i * kLinesAtOnce + threadIdx.x / kStep; };
    const auto is_row = [](int i) { return i < kRows / kLinesAtOnce; };
    const auto line = [&](int i) {
      if (is_row(i)) return position(i);
      return line_at(kRows + threadIdx.x / kStep) + (i * kLinesAtOnce - kRows) / Sums::kColumns;
    };

    Code codes[kFetches];
    const auto fetch = [&](int first) {
      const auto [tap, channel] = schedule.place(first + own_k);
      const int x_offset = p.window.tap_pixel(tap) * p.channels + channel;
      const int w_offset = tap * p.channels + channel;
#pragma unroll
      for (int i = 0; i < kFetches; ++i) {
        const int start = staging.starts[line(i)];
        codes[i] = is_row(i) ? xs[start + x_offset] : ws[start + w_offset];
      }
    };

    Sums sums(adder);
    fetch(0);
#pragma unroll 1
    for (int first = 0, chunk_end = schedule.chunk; first < schedule.steps; first += kStep) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kFetches; ++i) {
        staging.operands[own_k][position(i)] =
            is_row(i) ? functor.decode_x(codes[i]) : functor.decode_w(codes[i]);
      }
      if constexpr (!kIsFloat) {
        if (p.epilogue.has_zero_points()) {
#pragma unroll
          for (int i = 0; i < kFetches; ++i) staging.codes[line(i)][own_k] = codes[i];
        }
      }
      __syncthreads();
      if (!kIsFloat && p.epilogue.has_zero_points() && thread < kLines) {
        add_codes(p, grid, schedule.depth - first, staging);
      }
      fetch(first + kStep);

      const auto load = [&](int k) {
        const Operand* step = staging.operands[k - first];
        return Operands{
            decltype(Operands::x)::load(step + thread / kWarp * Sums::kRows),
            decltype(Operands::w)::load(step + kRows + thread % kWarp * Sums::kColumns)};
      };
#pragma unroll 1
      for (int k = first, last = min(first + kStep, schedule.steps); k < last;) {
        const int end = min(last, chunk_end);
        sums.add(functor, adder, schedule, k, end, load);
        k = end;
        if (k != chunk_end) break;
        sums.finish_chunk(adder, totals);
        chunk_end = schedule.next_chunk_end(chunk_end);
      }
    }
  }

  // Adds the first `count` staged codes of the thread's line to their sum.
  __device__ __forceinline__ static void add_codes(const Problem& p, const OrderedGrid& grid,
                                                   int count, Staging& staging) {
    const int sign =
        sign_bit(threadIdx.x < kRows ? p.epilogue.rows : p.epilogue.columns, grid.code_dtype);
    const Packed<uint16_t> codes{*reinterpret_cast<const uint4*>(&staging.codes[threadIdx.x])};
    int sum = 0;
#pragma unroll
    for (int k = 0; k < kStep; ++k) sum += k < count ? (codes[k] ^ sign) - sign : 0;
    staging.code_sums[threadIdx.x] += sum;
  }
};

template <class Functor, class Adder>
__global__ __launch_bounds__(kOrderedThreads, 2) void ordered_general_kernel(
    const __grid_constant__ Problem p, const __grid_constant__ OrderedGrid grid, Functor functor,
    Adder adder) {
  OrderedTile<Functor, Adder, GeneralSums<Adder>>::run(p, grid, functor, adder);
}

}  // namespace approx::cuda
