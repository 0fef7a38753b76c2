// The two widths of a panel's entries: how 16 bytes of them are gathered from a table, and summed.
//
// gather() reads the table's rows for the columns' `weights` at the codes 8 * eighth to
// 8 * eighth + 7, and transposes them into one vector a code. spread() deals the eighths out so
// that the lanes of a load fall on different banks.
#pragma once

#include "cuda/settings.h"
#include "cuda/vector.cuh"

namespace approx::cuda {

__device__ __forceinline__ uint32_t word(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// Unlike __byte_perm, this can fill a byte with the sign of another.
__device__ __forceinline__ uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

// Loads the entries for one row's chunk of codes. At its j-th turn, lane l takes k = j ^ l % 8.
__device__ __forceinline__ void look_up(const char* panel, uint2 codes, uint4 (&entries)[8]) {
  const uint32_t turn = threadIdx.x % kPanelChunk;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t ordered = permute(codes.x, codes.y, (0x3210 + 0x4444 * half) ^ turn * 0x1111);
    const uint32_t offsets = (0x30201000 + 0x40404040 * half) ^ turn * 0x10101010;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t address = permute(ordered, offsets, 0xcc04 + 0x11 * j);  // code << 8 | k << 4
      entries[4 * half + j] = *reinterpret_cast<const uint4*>(panel + address);
    }
  }
}

struct ShortEntries {
  static constexpr int kBytes = 2;

  __device__ static int spread(int index, int k) { return index ^ k; }

  __device__ __forceinline__ static void gather(const void* table, const uint8_t* weights,
                                                int eighth, uint4 (&entries)[8]) {
    uint4 rows[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      rows[n] = static_cast<const uint4*>(table)[weights[n * kPanelChunk] * (kCodes / 8) + eighth];
    }
#pragma unroll
    for (int code = 0; code < 8; ++code) {
      const auto pair = [&](int n) {
        return __byte_perm(word(rows[n], code / 2), word(rows[n + 1], code / 2),
                           code % 2 == 0 ? 0x5410 : 0x7632);
      };
      entries[code] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // Whole words are added with wrap-around, and their upper halves again on their own. The
  // difference is the sum of the lower halves. The two additions use different pipes.
  struct Sums {
    uint32_t words[4], uppers[4];

    __device__ __forceinline__ void add(const uint4 (&entries)[8]) {
#pragma unroll
      for (const uint4& entry : entries) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words[i] += word(entry, i);
          uppers[i] = __dp2a_lo(word(entry, i), 0x0100U, uppers[i]);
        }
      }
    }

    __device__ __forceinline__ void unpack(uint32_t* columns) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        columns[2 * i] = words[i] - (uppers[i] << 16);
        columns[2 * i + 1] = uppers[i];
      }
    }
  };
};

struct ByteEntries {
  static constexpr int kBytes = 1;

  __device__ static int spread(int index, int k) { return index ^ 2 * k; }

  __device__ __forceinline__ static void gather(const void* table, const uint8_t* weights,
                                                int eighth, uint4 (&entries)[8]) {
    uint32_t words[8][4];  // [code][four columns]
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) {
      uint2 rows[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        rows[n] = static_cast<const uint2*>(
            table)[weights[(4 * quad + n) * kPanelChunk] * (kCodes / 8) + eighth];
      }
#pragma unroll
      for (int code = 0; code < 8; code += 2) {
        const auto zip = [&](int n) {
          return __byte_perm(code < 4 ? rows[n].x : rows[n].y,
                             code < 4 ? rows[n + 1].x : rows[n + 1].y,
                             code % 4 == 0 ? 0x5140 : 0x7362);
        };
        words[code][quad] = __byte_perm(zip(0), zip(2), 0x5410);
        words[code + 1][quad] = __byte_perm(zip(0), zip(2), 0x7632);
      }
    }
#pragma unroll
    for (int code = 0; code < 8; ++code) {
      entries[code] = {words[code][0], words[code][1], words[code][2], words[code][3]};
    }
  }

  // Over a chunk, the odd bytes of a word are summed in two 16-bit halves, and the even ones are
  // what the sum of the whole words leaves.
  struct Sums {
    uint32_t columns[16];

    __device__ __forceinline__ void add(const uint4 (&entries)[8]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t whole = 0, odd = 0;
#pragma unroll
        for (const uint4& entry : entries) {
          whole += word(entry, i);
          odd += __byte_perm(word(entry, i), 0, 0x4341);
        }
        const uint32_t even = whole - (odd << 8);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          columns[4 * i + j] =
              __dp2a_lo(j % 2 == 0 ? even : odd, j < 2 ? 1U : 0x100U, columns[4 * i + j]);
        }
      }
    }

    __device__ __forceinline__ void unpack(uint32_t* out) const {
#pragma unroll
      for (int i = 0; i < 16; ++i) out[i] = columns[i];
    }
  };
};

}  // namespace approx::cuda
