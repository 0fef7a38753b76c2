// What the kernels share whose thread blocks work in pairs, on swizzled operands in shared memory.
#pragma once

#include "core/portable.h"

// Only Hopper and later know clusters.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define AL_IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define AL_IN_PAIRS
#endif

namespace approx::cuda {

__device__ __forceinline__ void sync_pair() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The address in units of 16 bytes, 1,024 bytes between groups of 8 lines, and the 128-byte
// swizzle.
__device__ __forceinline__ uint64_t swizzled_at(uint32_t address) {
  return uint64_t{64 | 1 << 30} << 32 | ((address >> 4 & 0x3fff) | 1 << 16);
}

}  // namespace approx::cuda
