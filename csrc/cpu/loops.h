// Loops that are written once and inlined into the routines of each instruction set, where the
// compiler vectorises them for that set.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#include "cpu/routines.h"
#include "cpu/vectors.h"

namespace approx::cpu::loops {

// Magnitudes of floats order as their bit patterns do, and integer maxima may be reordered.
template <class Real, class Bits>
inline Range find_range(const Real* values, int64_t count) {
  const auto infinity = bit_cast<Bits>(Real{std::numeric_limits<float>::infinity()});
  Bits below = 0, above = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, values + i, sizeof bits);
    const Bits magnitude = bits & std::numeric_limits<Bits>::max();
    const Bits finite = magnitude & -static_cast<Bits>(magnitude < infinity);
    const Bits sign = bits >> std::numeric_limits<Bits>::digits;
    below = greater<Bits>(below, finite & sign);
    above = greater<Bits>(above, finite & ~sign);
  }
  return {0 - static_cast<float>(bit_cast<Real>(below)), static_cast<float>(bit_cast<Real>(above))};
}

inline Range find_range(const void* values, Dtype dtype, int64_t count) {
  return visit_float(dtype, [&](auto type) {
    using Real = decltype(type);
    const auto* typed = static_cast<const Real*>(values);
    if constexpr (sizeof(Real) == 8) {
      Range range{0, 0};
      for (int64_t i = 0; i < count; ++i) {
        const auto value = static_cast<float>(typed[i]);
        if (is_finite(value)) range = {lesser(range.lo, value), greater(range.hi, value)};
      }
      return range;
    } else {
      using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int16_t>;
      return find_range<Real, Bits>(typed, count);
    }
  });
}

template <class Code>
bool quantise(const void* values, Dtype dtype, int64_t count, Quantiser quantiser, Code* codes) {
  return visit_float(dtype, [&](auto type) {
    int finite = 1;
    AL_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      const auto value = static_cast<float>(static_cast<const decltype(type)*>(values)[i]);
      finite &= is_finite(value) ? 1 : 0;
      codes[i] = static_cast<Code>(quantiser.code(value));
    }
    return finite != 0;
  });
}

inline void store(const Epilogue& epilogue, Patch<uint32_t> patch) {
  epilogue.with_store<uint32_t>([&](const auto store) {
    const RowParamArrays<uint32_t>& inner = *patch.inner.lines;
    const int64_t first = patch.inner.first, count = patch.inner.count, start = inner.index[first];
    for (int o = 0; o < patch.outer.count; ++o) {
      const RowParams<uint32_t> outer = (*patch.outer.lines)[patch.outer.first + o];
      const uint32_t* sums = patch.sums + o * patch.stride;
      AL_INDEPENDENT
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = first + i;
        store(sums[i], outer,
              {start + i, inner.table_offset[at], inner.zero_point[at], inner.code_sum[at],
               inner.scale[at], inner.bias[at]});
      }
    }
  });
}

// Two 16-bit entries are added as one word, and the upper one again by itself. That widens both
// with a shift and two additions, and no shuffle.
template <int kWidth, int kLanes>
inline void add_panel_row(const uint16_t* panel, int depth, const uint8_t* codes, uint32_t* sums) {
  using Words = Vector<uint32_t, kLanes / 2>;
  constexpr int64_t kVectors = kWidth / kLanes;
  Words both[kVectors] = {}, upper[kVectors] = {};
#pragma GCC unroll 16
  for (int64_t k = 0; k < depth; ++k) {
    const uint16_t* entries = panel + k * panel_pitch(kWidth) + size_t{codes[k]} * kWidth;
    for (int64_t v = 0; v < kVectors; ++v) {
      Words pairs;
      std::memcpy(&pairs, entries + v * kLanes, sizeof pairs);
      both[v] += pairs;
      upper[v] += pairs >> 16;
    }
  }
  for (int64_t v = 0; v < kVectors; ++v) {
    add_to(sums + v * kLanes, both[v] - (upper[v] << 16));
    add_to(sums + v * kLanes + kLanes / 2, upper[v]);
  }
}

template <int kWidth, int kLanes>
inline void add_panel(const uint16_t* panel, int depth, const uint8_t* codes, int code_stride,
                      int rows, uint32_t* sums) {
  for (int row = 0; row < rows; ++row, codes += code_stride, sums += kWidth) {
    if (depth == kPanelDepth) {
      add_panel_row<kWidth, kLanes>(panel, kPanelDepth, codes, sums);
    } else {
      add_panel_row<kWidth, kLanes>(panel, depth, codes, sums);
    }
  }
}

}  // namespace approx::cpu::loops
