// Expands an operand with block scales into the terms and parameters that block_gemm.cu reads.
#include "core/geometry.h"
#include "cuda/block_gemm.h"
#include "cuda/launch.cuh"
#include "cuda/teams.cuh"
#include "multiplier/visit.h"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256, kUnits = kBlockStepBytes / 16, kStepsAtOnce = 2;

struct Side {
  BlockOperand operand;
  bool is_x, is_float, is_affine;
  int groups, depth, block, terms, tile_lines, tiles, blocks, steps;
  int base;  // what each product has beyond its entry in a panel
  Divisor units_per_block, units_per_term;

  // A line among those of all groups. What lies past the end repeats the last.
  __device__ int64_t line(int tile, int within) const {
    return tile / tiles * operand.group_lines +
           min(tile % tiles * tile_lines + within, operand.lines - 1);
  }

  __device__ QuantParams params(int64_t line, int index) const {
    return operand.scales.at(line, index / operand.blocks_per_scale);
  }

  // The numbers that eight codes stand for.
  __device__ __forceinline__ void load(int64_t at, float (&values)[8]) const {
    const Element& element = operand.element;
    if (element.bytes() == 2) {
      const auto codes =
          Packed<uint16_t>::load(reinterpret_cast<const uint16_t*>(operand.codes) + at);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = element.kind == Element::Kind::kFloat16
                        ? static_cast<float>(bit_cast<Float16>(codes[i]))
                        : static_cast<float>(bit_cast<BFloat16>(codes[i]));
      }
    } else {
      const uint2 words = __ldg(reinterpret_cast<const uint2*>(operand.codes + at));
      const Packed<uint8_t> codes{{words.x, words.y, 0, 0}};
      __builtin_assume(element.kind <= Element::Kind::kNarrowFloat);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = element.value(codes[i]);
    }
  }
};

// A team finds the parameters of one line in one block. One past the end repeats the last.
__global__ __launch_bounds__(kThreads) void block_params_kernel(const __grid_constant__ Side side,
                                                                const int32_t* offsets, Team team) {
  const int lines = side.groups * side.tiles * side.tile_lines;
  const int index = static_cast<int>(lesser(team.index(), int64_t{lines} * side.blocks - 1));
  const int block = index % side.blocks, position = index / side.blocks;
  const int tile = position / side.tile_lines, within = position % side.tile_lines;
  const int64_t line = side.line(tile, within), start = line * side.depth + block * side.block;
  const int count = min(side.block, side.depth - block * side.block);
  const int64_t at = (int64_t{tile} * side.blocks + block) * side.tile_lines + within;
  const QuantParams params = side.params(line, block);

  if (side.is_affine) {
    int table_offset = 0, code_sum = 0;
    for (int k = 16 * team.lane(); k < count; k += 16 * team.lanes()) {
      const auto codes =
          Packed<uint8_t>::load(reinterpret_cast<const uint8_t*>(side.operand.codes) + start + k);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        table_offset += offsets ? __ldg(offsets + codes[i]) : 0;
        code_sum += side.operand.element.codes.is_signed ? static_cast<int8_t>(codes[i]) : codes[i];
      }
    }
    table_offset = warp_sum(table_offset, team.lanes()) + count * side.base;
    code_sum = warp_sum(code_sum, team.lanes()) - (side.is_x ? count * params.zero_point : 0);
    if (team.lane() != 0) return;
    reinterpret_cast<AffineParams*>(side.operand.params)[at] = {params.scale, table_offset,
                                                                -params.zero_point, code_sum};
    return;
  }

  float boost = 1;
  if (side.is_float && side.is_x) {
    float size = 0, values[8];
    for (int k = 8 * team.lane(); k < count; k += 8 * team.lanes()) {
      side.load(start + k, values);
#pragma unroll
      for (const float value : values) size = fmaxf(size, fabsf(value - params.zero_point));
    }
    // The largest comes to lie from 2^13 to 2^14. No product with a significand then overflows.
    const int exponent = bit_cast<int>(team.greatest(size)) >> kMantissaBits;
    if (exponent > 0) boost = bit_cast<float>(min(254 + 13 - exponent, 253) << kMantissaBits);
    if (team.lane() == 0) side.operand.boosts[at] = boost;
  }
  if (team.lane() == 0) reinterpret_cast<float*>(side.operand.params)[at] = params.scale / boost;
}

// Where 16 bytes of an expanded operand come from.
struct Source {
  int64_t line, code, param;
  int block, term;
};

struct IntegerTerms {
  static constexpr int kCount = 16;

  const int8_t* table;  // [term / 4][code][4]

  __device__ auto prepare(const Side& side) const {
    extern __shared__ uint8_t entries[];
    for (int i = threadIdx.x; i < side.terms * kCodes; i += kThreads) {
      const int term = i / kCodes;
      entries[i] = __ldg(table + (term / 4 * kCodes + i % kCodes) * 4 + term % 4);
    }
    __syncthreads();
    return [&side](const Source& source) {
      const auto codes =
          Packed<uint8_t>::load(reinterpret_cast<const uint8_t*>(side.operand.codes) + source.code);
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        words[i / 4] |= entries[source.term * kCodes + codes[i]] << i % 4 * 8;
      }
      return uint4{words[0], words[1], words[2], words[3]};
    };
  }
};

// Term r is the product of x and the r-th significand, times the power of two of each w that has
// this significand. An exact product is its own single term.
template <class Functor>
struct FloatTerms {
  static constexpr int kCount = 8;

  Functor functor;
  FloatFormat format;  // exists if it changes any of this operand's values

  __device__ auto prepare(const Side& side) const {
    return [this, &side](const Source& source) {
      const uint32_t mantissa = source.term << (kMantissaBits + 1 - __ffs(side.terms));
      float values[kCount];
      side.load(source.code, values);
      if (side.operand.scales.zero_points) {
        const auto zero = static_cast<float>(side.params(source.line, source.block).zero_point);
#pragma unroll
        for (float& value : values) value -= zero;
      }
      if (format.exists()) {
#pragma unroll
        for (float& value : values) value = format.round(value);
      }
      constexpr bool kIsExact = std::is_same_v<Functor, ExactProduct<float>>;
      if (side.is_x) {
        const float boost = side.operand.boosts[source.param];
#pragma unroll
        for (float& value : values) {
          if (!kIsExact)
            value = multiply_codes(functor, value, bit_cast<float>(kOneBits | mantissa));
          value *= boost;
        }
      } else if (!kIsExact) {
#pragma unroll
        for (float& value : values) {
          value = SplitFloat::mantissa_of(value) == mantissa ? SplitFloat::scale_of(value) : 0;
        }
      }
      const auto pair = [&](int i) -> uint32_t {
        return Float16(values[i]).bits | uint32_t{Float16(values[i + 1]).bits} << 16;
      };
      return uint4{pair(0), pair(2), pair(4), pair(6)};
    };
  }
};

// A thread block writes a few steps of one tile, with the 128-byte swizzle.
template <class Terms>
__global__ __launch_bounds__(kThreads) void block_expand_kernel(
    const __grid_constant__ Side side, const __grid_constant__ Terms terms) {
  const auto unit_of = terms.prepare(side);
  const int runs = ceil_div(side.steps, kStepsAtOnce), tile = blockIdx.x / runs;
  const int first = blockIdx.x % runs * kStepsAtOnce, unit = threadIdx.x % kUnits;
  const int64_t first_line = side.line(tile, 0);
  const int last = max(side.operand.lines - 1 - tile % side.tiles * side.tile_lines, 0);
  for (int step = first; step < min(first + kStepsAtOnce, side.steps); ++step) {
    const auto [block, in_block] = side.units_per_block.divide(step * kUnits + unit);
    const auto [term, in_term] = side.units_per_term.divide(in_block);
    const int k = block * side.block + in_term * Terms::kCount;
    const int64_t params = (int64_t{tile} * side.blocks + block) * side.tile_lines;
    auto* out = reinterpret_cast<uint4*>(side.operand.expanded) +
                (int64_t{tile} * side.steps + step) * side.tile_lines * kUnits;
#pragma unroll 2
    for (int within = threadIdx.x / kUnits; within < side.tile_lines; within += kThreads / kUnits) {
      const int64_t line = first_line + min(within, last);
      uint4 words{};
      if (term < side.terms && k < side.depth) {
        words = unit_of(Source{line, line * side.depth + k, params + within, block, term});
      }
      out[within * kUnits + (unit ^ within % 8)] = words;
    }
  }
}

// A thread moves two chunks of a line.
__global__ __launch_bounds__(kThreads) void block_chunks_kernel(const __grid_constant__ Side side) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t pair = index / side.tile_lines, pairs = side.depth / 16, tile = pair / pairs;
  if (tile >= side.groups * side.tiles) return;
  const int within = static_cast<int>(index - pair * side.tile_lines);
  const uint4 codes = __ldg(reinterpret_cast<const uint4*>(side.operand.codes) +
                            side.line(tile, within) * pairs + pair - tile * pairs);
  auto* out = reinterpret_cast<uint2*>(side.operand.expanded) + 2 * pair * side.tile_lines + within;
  out[0] = {codes.x, codes.y};
  out[side.tile_lines] = {codes.z, codes.w};
}

// Whether a multiplier's own rounding leaves every value of the element as it is. The element lies
// within the multiplier's format, so only a cut mantissa or a flushed subnormal can differ.
bool passes_unchanged(const Element& element, const Spec& spec) {
  if (spec.family == Family::ExactFloat) return true;
  const float least = element.value(1);
  return element.mantissa <= spec.floats.mantissa_bits && spec.float_format().round(least) == least;
}

}  // namespace

void expand_blocks(const BlockGemm& gemm, int which, const Multiplier& multiplier) {
  const Side side{
      .operand = gemm.operands[which],
      .is_x = which == kX,
      .is_float = gemm.is_float,
      .is_affine = gemm.is_affine,
      .groups = gemm.groups,
      .depth = gemm.depth,
      .block = gemm.block,
      .terms = gemm.terms,
      .tile_lines = gemm.tile_lines(which),
      .tiles = gemm.tiles(which),
      .blocks = gemm.blocks(),
      .steps = gemm.steps(),
      .base = gemm.is_panel && which == kX ? static_cast<int>(multiplier.spec.table.base) : 0,
      .units_per_block = 2 * gemm.slices(),
      .units_per_term = gemm.units_per_term()};
  const Spec& spec = multiplier.spec;
  const FactorSpec& factors = spec.table.factors;
  const bool has_offsets =
      !gemm.is_panel && (which == kX ? factors.has_x_offset : factors.has_w_offset);
  const bool reads_codes = gemm.is_affine || (gemm.is_float && which == kX);
  const Team team(reads_codes ? gemm.block / 32 : 1);
  const int64_t tiles = int64_t{side.groups} * side.tiles;
  launch({"block parameters", team.grid(tiles * side.tile_lines * side.blocks, kThreads), kThreads},
         block_params_kernel, side,
         has_offsets ? multiplier.table().factors.offsets[which] : nullptr, team);

  if (gemm.is_panel) {
    const unsigned grid = ceil_div(tiles * side.tile_lines * (side.depth / 16), kThreads);
    return launch({"block chunks", grid, kThreads}, block_chunks_kernel, side);
  }
  const auto run = [&](const auto& terms, int table_bytes) {
    const unsigned grid = tiles * ceil_div(side.steps, kStepsAtOnce);
    launch({"block expand kernel", grid, kThreads, table_bytes},
           block_expand_kernel<std::decay_t<decltype(terms)>>, side, terms);
  };
  if (!gemm.is_float) {
    return run(IntegerTerms{multiplier.table().factors.terms[which][0][0]}, gemm.terms * kCodes);
  }
  const bool is_kept = passes_unchanged(side.operand.element, spec);
  visit_float_functor(multiplier, [&]<class Functor>(const Functor& functor) {
    run(FloatTerms<Functor>{functor, is_kept ? FloatFormat{} : spec.float_format()}, 0);
  });
}

}  // namespace approx::cuda
