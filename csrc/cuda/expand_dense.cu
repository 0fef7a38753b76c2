// Expands both operands into the terms that the dense kernel multiplies.
#include "cuda/dense.cuh"
#include "cuda/fragments.cuh"
#include "cuda/launch.cuh"
#include "multiplier/limbs.h"
#include "multiplier/visit.h"

namespace approx::cuda {
namespace {

constexpr int kThreads = 512, kLoads = kSlabBytes / 16 / kThreads;

struct Lines {
  Codes codes;
  Window window;
  int count, slabs;  // in a group
  char* out;
};

struct ExpandGrid {
  Lines operands[2];
  int groups, channels, padded_channels;
  Divisor units_per_tap;
  int steps_per_term, first_term;
  int first_step, steps;  // of the round, counted from the start of the first term
};

// An integer's terms come from tables of [term / stride][code][stride] bytes. A block copies the
// one term that it expands to shared memory.
template <class Pattern>
struct IntegerTerms {
  using Code = Pattern;
  using Term = int8_t;

  const int8_t* tables[2];
  int codes[2], stride;

  __device__ auto prepare(int operand, int term) const {
    extern __shared__ int8_t entries[];
    const int count = codes[operand];
    const int8_t* first = tables[operand] + term / stride * count * stride + term % stride;
#pragma unroll 16
    for (int code = threadIdx.x; code < count; code += kThreads) {
      entries[code] = __ldg(first + code * stride);
    }
    __syncthreads();
    return [count](Code code) { return entries[sizeof(Code) == 1 ? code : code & (count - 1)]; };
  }
};

// Term r is the product of x and the r-th significand, times the power of two of each w that has
// this significand. Both are exact in bfloat16. An exact product is its own single term.
template <class Functor>
struct FloatTerms {
  using Code = float;
  using Term = uint16_t;

  Functor functor;
  int mantissa_bits;
  int* out_of_range;

  __device__ auto prepare(int operand, int term) const {
    const uint32_t mantissa = term << (kMantissaBits - mantissa_bits);
    return [*this, operand, mantissa](float value) -> Term {
      if (mantissa == 0 && !MantissaSum::in_fast_range(value)) *out_of_range = 1;
      if constexpr (!std::is_same_v<Functor, ExactProduct<float>>) {
        if (operand == kX) {
          value = multiply_codes(functor, value, bit_cast<float>(kOneBits | mantissa));
        } else {
          value = SplitFloat::mantissa_of(value) == mantissa ? SplitFloat::scale_of(value) : 0;
        }
      }
      return bit_cast<uint32_t>(value) >> 16;
    };
  }
};

// blockIdx.x is the term, so that blocks which read the same codes run together, and blockIdx.z the
// operand. A block writes one step of a slab at a time.
template <class Terms>
__global__ __launch_bounds__(kThreads) void expand_dense_kernel(
    const __grid_constant__ ExpandGrid grid, const __grid_constant__ Terms terms) {
  using Code = typename Terms::Code;
  constexpr int kCount = 16 / sizeof(typename Terms::Term), kWords = kCount * sizeof(Code) / 16;
  const int operand = blockIdx.z, start = blockIdx.x * grid.steps_per_term;
  const Lines& lines = grid.operands[operand];
  const int first = max(grid.first_step - start, 0);
  const int steps = min(grid.first_step + grid.steps - start, grid.steps_per_term) - first;
  const int items = grid.groups * lines.slabs * steps;
  if (blockIdx.y >= items) return;
  const auto term_of = terms.prepare(operand, grid.first_term + blockIdx.x);

  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const int slab = item / steps, step = first + item % steps, unit = threadIdx.x % 8;
    const auto [tap, within] = grid.units_per_tap.divide(step * 8 + unit);
    const int count = tap < lines.window.taps ? grid.channels - within * kCount : 0;
    const Code* codes = lines.codes.of_group<Code>(slab / lines.slabs) + within * kCount;

    Packed<Code> loaded[kLoads][kWords] = {};
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
      const int position = slab % lines.slabs * kDenseLines + (n * kThreads + threadIdx.x) / 8;
      const int line = min(operand == kW ? column_at(position) : position, lines.count - 1);
      if (count <= 0) continue;
      const int pixel = lines.window.first_pixel(line) + lines.window.tap_pixel(tap);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        loaded[n][word] =
            Packed<Code>::load(codes + pixel * grid.padded_channels + word * Packed<Code>::kCount);
      }
    }
    char* out =
        lines.out + (int64_t{slab} * grid.steps + start + step - grid.first_step) * kSlabBytes;
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
      Vector<typename Terms::Term, kCount> expanded{};
      const auto expand = [&](int i) {
        expanded[i] = term_of(loaded[n][i / Packed<Code>::kCount][i % Packed<Code>::kCount]);
      };
      if (count >= kCount) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) expand(i);
      } else {
#pragma unroll
        for (int i = 0; i < kCount - 1; ++i) {
          if (i < count) expand(i);
        }
      }
      expanded.store_whole(reinterpret_cast<typename Terms::Term*>(
          out + slab_offset((n * kThreads + threadIdx.x) / 8, unit)));
    }
  }
}

}  // namespace

void expand_dense(const Problem& p, const Multiplier& multiplier, const DenseRound& round,
                  int64_t first, const Device& device, int* out_of_range) {
  const Spec& spec = multiplier.spec;
  const int units_per_tap = p.padded_channels / dense_unit(spec);
  const int steps_per_term = ceil_div(units_per_tap * p.window.taps, kDenseStepBytes / 16);
  const auto lines = [](const Codes& codes, const Window& window, int count, void* out) {
    return Lines{codes, window, count, round_up(count, kDenseTile) / kDenseLines,
                 static_cast<char*>(out)};
  };
  const ExpandGrid grid{
      .operands = {lines(p.x, p.window, p.rows, round.rows),
                   lines(p.w, Window::consecutive(p.window.taps), p.columns, round.columns)},
      .groups = p.groups,
      .channels = p.channels,
      .padded_channels = p.padded_channels,
      .units_per_tap = units_per_tap,
      .steps_per_term = steps_per_term,
      .first_term = static_cast<int>(first / steps_per_term),
      .first_step = static_cast<int>(first % steps_per_term),
      .steps = round.steps};
  const auto run = [&](const auto& terms, int table_bytes) {
    // Every block fills its table once, so a large table calls for few blocks.
    const int count = ceil_div(grid.first_step + grid.steps, steps_per_term);
    const int blocks = greater(device.processors * (table_bytes > 4096 ? 1 : 4) / count, 1);
    launch({"expand kernel", dim3(count, blocks, 2), kThreads, table_bytes},
           expand_dense_kernel<std::decay_t<decltype(terms)>>, grid, terms);
  };

  if (spec.is_float()) {
    visit_float_functor(multiplier, [&]<class Functor>(const Functor& functor) {
      run(FloatTerms<Functor>{functor, spec.floats.mantissa_bits, out_of_range}, 0);
    });
  } else if (spec.is_function()) {
    const LimbTables limbs = limb_tables(multiplier);
    const int x = 1 << spec.x.bits, w = 1 << spec.w.bits;
    run(IntegerTerms<uint16_t>{{limbs.terms[kX], limbs.terms[kW]}, {x, w}, kLimbGroup},
        greater(x, w));
  } else {
    const auto& terms = multiplier.table().factors.terms;
    run(IntegerTerms<uint8_t>{{terms[kX][0][0], terms[kW][0][0]}, {kCodes, kCodes}, 4}, kCodes);
  }
}

}  // namespace approx::cuda
