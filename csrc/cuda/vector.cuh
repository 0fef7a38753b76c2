// Wide loads, and sums across a warp.
#pragma once

#include "core/portable.h"

namespace approx::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

// Makes the compiler hold a value in a register here, and neither compute it later nor again.
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Copied by as few instructions as its size allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T items[kCount];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }

  __device__ static bool is_aligned(const T* at) {
    return reinterpret_cast<uint64_t>(at) % alignof(Vector) == 0;
  }
  __device__ static Vector load(const T* from) { return *reinterpret_cast<const Vector*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }

  // To global memory. nvcc splits an ordinary store among the branches that lead to it.
  __device__ __forceinline__ void store_whole(T* to) const {
    if constexpr (sizeof(Vector) >= 16) {
      constexpr int kStores = sizeof(Vector) / 16;
      const auto words = bit_cast<Vector<uint4, kStores>>(*this);
#pragma unroll
      for (int i = 0; i < kStores; ++i) __stwb(reinterpret_cast<uint4*>(to) + i, words[i]);
    } else if constexpr (sizeof(Vector) == 8) {
      __stwb(reinterpret_cast<uint2*>(to), bit_cast<uint2>(*this));
    } else if constexpr (sizeof(Vector) == 4) {
      __stwb(reinterpret_cast<uint32_t*>(to), bit_cast<uint32_t>(*this));
    } else {
      store(to);
    }
  }
};

// 16 bytes that stay in four registers. A Vector of bytes would take sixteen.
template <class T>
struct Packed {
  static constexpr int kCount = 16 / sizeof(T);
  uint4 words;

  __device__ static Packed load(const T* from) {
    return {__ldg(reinterpret_cast<const uint4*>(from))};
  }

  __device__ uint32_t word(int i) const {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
  }

  __device__ T operator[](int i) const {
    if constexpr (sizeof(T) == 1) {
      return static_cast<T>(__byte_perm(word(i / 4), 0, 0x4440 + i % 4));
    } else if constexpr (sizeof(T) == 2) {
      return bit_cast<T>(static_cast<uint16_t>(word(i / 2) >> i % 2 * 16));
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(word(i));
    } else {
      return bit_cast<T>(uint2{word(2 * i), word(2 * i + 1)});
    }
  }
};

// Every lane gets the sum over its aligned run of `lanes`, a power of two.
template <class T>
__device__ T warp_sum(T value, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

}  // namespace approx::cuda
