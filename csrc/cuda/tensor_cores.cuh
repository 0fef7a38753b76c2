// The two ways that a warpgroup multiplies rows in registers by columns in shared memory.
//
// Both take a k-step of 32 bytes: two units of [column][16 bytes]. A thread holds one or two
// fragments of four words, each for two rows, and the sums of those rows with every fourth pair of
// columns. Stages of columns arrive through a ring of kSlots buffers.
#pragma once

#include "cuda/copies.cuh"
#include "cuda/instructions.cuh"
#include "cuda/settings.h"
#include "cuda/vector.cuh"

namespace approx::cuda {

constexpr int kGroupThreads = 128, kSlots = 4;

// Ampere and later: mma, fed by cp.async.
struct Mma {
  static constexpr bool kIsCompiled = kHasAsyncCopies;

  __device__ static void start(uint32_t /*barriers*/) {}

  // Called for every stage in turn, and with a null source after the last.
  template <int kBytes, int kThreads = kGroupThreads>
  __device__ __forceinline__ static void fetch(uint32_t slot, uint32_t, const char* source) {
    if (source) {
#pragma unroll
      for (int i = 0; i < kBytes; i += 16 * kThreads) {
        const int at = i + 16 * threadIdx.x;
        copy_async<16>(slot + at, source + at);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ static void await(uint32_t /*barrier*/, int /*parity*/) {
    await_copies<kSlots - 2>();
    __syncthreads();
  }

  __device__ static void begin() {}
  __device__ static void end() {}
  __device__ static void drain() {}

  template <int kColumns, int kHalves>
  __device__ __forceinline__ static void multiply(uint32_t (&sums)[kHalves][kColumns / 2],
                                                  const uint32_t (&rows)[kHalves][4],
                                                  uint32_t columns) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t mine = columns + 16 * (lane / 8 % 2 * kColumns + lane / 16 * 8 + lane % 8);
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      uint32_t b[4];
      load_matrices(mine + 16 * n, b);
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        mma(sums[i % kHalves] + n / 2 + i / kHalves * 4, rows[i % kHalves], b + i / kHalves * 2);
      }
    }
  }
};

// Hopper: wgmma, which runs while the warps expand the next rows, fed by the bulk copy engine.
struct Wgmma {
  static constexpr bool kIsCompiled = kHasWgmma;

  // A block barrier must follow.
  __device__ static void start(uint32_t barriers) {
    if (threadIdx.x != 0) return;
    for (int slot = 0; slot < kSlots; ++slot) Barrier{barriers + 8 * slot}.start(1);
    fence_async_proxy();
  }

  template <int kBytes, int kThreads = kGroupThreads>
  __device__ __forceinline__ static void fetch(uint32_t slot, uint32_t barrier,
                                               const char* source) {
    if (threadIdx.x != 0 || !source) return;
    Barrier{barrier}.expect(kBytes);
    Barrier{barrier}.copy(slot, source, kBytes);
  }

  __device__ static void await(uint32_t barrier, int parity) { Barrier{barrier}.await(parity); }

  __device__ static void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

  // Closes a batch of multiplications, and waits for the one before it.
  __device__ static void end() {
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  __device__ static void drain() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

  template <int kColumns, int kHalves>
  __device__ __forceinline__ static void multiply(uint32_t (&sums)[kHalves][kColumns / 2],
                                                  const uint32_t (&rows)[kHalves][4],
                                                  uint32_t columns) {
    // In 16-byte units: the address, the distance between the two units, and that between groups
    // of 8 columns. Such a group is 128 contiguous bytes, so it needs no swizzle.
    const uint64_t descriptor = (columns >> 4 & 0x3fff) | kColumns << 16 | uint64_t{8} << 32;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) wgmma(sums[half], rows[half], descriptor);
  }
};

}  // namespace approx::cuda
