// The two ways that a warpgroup multiplies rows in registers by columns in shared memory.
//
// Both take a k-step of 32 bytes: two units of [column][16 bytes]. A thread holds two fragments of
// four words, each for two rows, and the sums of those rows with every fourth pair of columns.
// Stages of columns arrive through a ring of kSlots buffers.
#pragma once

#include "cuda/copies.cuh"
#include "cuda/settings.h"
#include "cuda/vector.cuh"

namespace approx::cuda {

constexpr int kGroupThreads = 128, kSlots = 4;

// Ampere and later: mma, fed by cp.async.
struct Mma {
  static constexpr bool kIsCompiled = true;

  __device__ static void start(uint32_t /*barriers*/) {}

  // Called for every stage in turn, and with a null source after the last.
  template <int kBytes>
  __device__ __forceinline__ static void fetch(uint32_t slot, uint32_t, const char* source) {
    if (source) {
#pragma unroll
      for (int i = 0; i < kBytes; i += 16 * kGroupThreads) {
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

  template <int kColumns>
  __device__ __forceinline__ static void multiply(uint32_t (&sums)[2][kColumns / 2],
                                                  const uint32_t (&rows)[2][4], uint32_t columns) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t mine = columns + 16 * (lane / 8 % 2 * kColumns + lane / 16 * 8 + lane % 8);
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      uint32_t b[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(mine + 16 * n)
                   : "memory");
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t* d = sums[i % 2] + n / 2 + i / 2 * 4;
        const uint32_t* a = rows[i % 2];
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i / 2 * 2]), "r"(b[i / 2 * 2 + 1]));
      }
    }
  }
};

#define AL_SUMS_4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define AL_SUMS_16(i) AL_SUMS_4(i), AL_SUMS_4(i + 4), AL_SUMS_4(i + 8), AL_SUMS_4(i + 12)
#define AL_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor)
#define AL_FIRST_32                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// Hopper: wgmma, which runs while the warps expand the next rows, fed by the bulk copy engine.
struct Wgmma {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static constexpr bool kIsCompiled = true;
#else
  static constexpr bool kIsCompiled = false;
#endif

  // A block barrier must follow.
  __device__ static void start(uint32_t barriers) {
    if (threadIdx.x != 0) return;
    for (int slot = 0; slot < kSlots; ++slot) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barriers + 8 * slot) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <int kBytes>
  __device__ __forceinline__ static void fetch(uint32_t slot, uint32_t barrier,
                                               const char* source) {
    if (threadIdx.x != 0 || !source) return;
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::
            "r"(barrier),
        "r"(slot), "l"(source), "n"(kBytes)
        : "memory");
  }

  __device__ __forceinline__ static void await(uint32_t barrier, int parity) {
    asm volatile(
        "{\n.reg .pred done;\n"
        "WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra WAIT;\n}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }

  __device__ static void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

  // Closes a batch of multiplications, and waits for the one before it.
  __device__ static void end() {
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  __device__ static void drain() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

  template <int kColumns>
  __device__ __forceinline__ static void multiply(uint32_t (&sums)[2][kColumns / 2],
                                                  const uint32_t (&rows)[2][4], uint32_t columns) {
    // In 16-byte units: the address, the distance between the two units, and that between groups
    // of 8 columns. Such a group is 128 contiguous bytes, so it needs no swizzle.
    const uint64_t descriptor = (columns >> 4 & 0x3fff) | kColumns << 16 | uint64_t{8} << 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t* d = sums[half];
      const uint32_t* a = rows[half];
      if constexpr (kColumns == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" AL_FIRST_32
                     "}, {%32, %33, %34, %35}, %36, 1;"
                     : AL_SUMS_16(0), AL_SUMS_16(16)
                     : AL_OPERANDS);
      } else {
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" AL_FIRST_32
            ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
            ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
            "}, {%64, %65, %66, %67}, %68, 1;"
            : AL_SUMS_16(0), AL_SUMS_16(16), AL_SUMS_16(32), AL_SUMS_16(48)
            : AL_OPERANDS);
      }
    }
  }
};

#undef AL_SUMS_4
#undef AL_SUMS_16
#undef AL_OPERANDS
#undef AL_FIRST_32

}  // namespace approx::cuda
