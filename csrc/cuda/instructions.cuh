// The PTX of the tensor cores, and of the barriers and bulk copies that feed them on Hopper.
#pragma once

#include "cuda/copies.cuh"

namespace approx::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Four matrices of 8 rows of 16 bytes. Each lane names one row.
__device__ __forceinline__ void load_matrices(uint32_t row, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// Every instruction below takes 32 bytes of K: int8 for integer sums, bfloat16 for float ones.
#define AL_SUMS_4(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define AL_SUMS_16(kind, i) \
  AL_SUMS_4(kind, i), AL_SUMS_4(kind, i + 4), AL_SUMS_4(kind, i + 8), AL_SUMS_4(kind, i + 12)
#define AL_SUMS_32(kind, i) AL_SUMS_16(kind, i), AL_SUMS_16(kind, i + 16)
#define AL_SUMS_128(kind) \
  AL_SUMS_32(kind, 0), AL_SUMS_32(kind, 32), AL_SUMS_32(kind, 64), AL_SUMS_32(kind, 96)
#define AL_ROWS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define AL_FIRST_32                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define AL_FIRST_64                                                                  \
  AL_FIRST_32                                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define AL_FIRST_128                                                                 \
  AL_FIRST_64                                                                        \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107"             \
  ", %108, %109, %110, %111, %112, %113, %114, %115, %116, %117"                     \
  ", %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// 16 rows by 8 columns, for one warp.
__device__ __forceinline__ void mma(uint32_t* d, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : AL_SUMS_4("+r", 0)
      : AL_ROWS, "r"(b[0]), "r"(b[1]));
}

__device__ __forceinline__ void mma(float* d, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : AL_SUMS_4("+f", 0)
      : AL_ROWS, "r"(b[0]), "r"(b[1]));
}

// 64 rows in registers by 64 or 128 columns in shared memory, for a warpgroup.
__device__ __forceinline__ void wgmma(uint32_t (&d)[32], const uint32_t* a, uint64_t columns) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" AL_FIRST_32
               "}, {%32, %33, %34, %35}, %36, 1;"
               : AL_SUMS_32("+r", 0)
               : AL_ROWS, "l"(columns));
}

__device__ __forceinline__ void wgmma(uint32_t (&d)[64], const uint32_t* a, uint64_t columns) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" AL_FIRST_64
               "}, {%64, %65, %66, %67}, %68, 1;"
               : AL_SUMS_32("+r", 0), AL_SUMS_32("+r", 32)
               : AL_ROWS, "l"(columns));
}

// 64 rows by 128 columns, both in shared memory, and floats in float16. Unless it `adds`, the sums
// start anew.
__device__ __forceinline__ void wgmma(uint32_t (&d)[64], uint64_t rows, uint64_t columns,
                                      int adds) {
  asm volatile(
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" AL_FIRST_64 "}, %64, %65, adds;\n}"
      : AL_SUMS_32("+r", 0), AL_SUMS_32("+r", 32)
      : "l"(rows), "l"(columns), "r"(adds));
}

__device__ __forceinline__ void wgmma(float (&d)[64], uint64_t rows, uint64_t columns, int adds) {
  asm volatile(
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" AL_FIRST_64
      "}, %64, %65, adds, 1, 1, 0, 0;\n}"
      : AL_SUMS_32("+f", 0), AL_SUMS_32("+f", 32)
      : "l"(rows), "l"(columns), "r"(adds));
}

// 64 rows by 256 columns, both in shared memory.
__device__ __forceinline__ void wgmma(uint32_t (&d)[128], uint64_t rows, uint64_t columns) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" AL_FIRST_128
               "}, %128, %129, 1;"
               : AL_SUMS_128("+r")
               : "l"(rows), "l"(columns));
}

__device__ __forceinline__ void wgmma(float (&d)[128], uint64_t rows, uint64_t columns) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" AL_FIRST_128
               "}, %128, %129, 1, 1, 1, 0, 0;"
               : AL_SUMS_128("+f")
               : "l"(rows), "l"(columns));
}

#undef AL_SUMS_4
#undef AL_SUMS_16
#undef AL_SUMS_32
#undef AL_SUMS_128
#undef AL_ROWS
#undef AL_FIRST_32
#undef AL_FIRST_64
#undef AL_FIRST_128

// Orders ordinary writes to shared memory before those of the copy engine and the reads of wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An mbarrier in shared memory. A phase ends with its last arrival and its last expected byte.
struct Barrier {
  uint32_t address;

  __device__ void start(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  // Arrives, and adds bytes to wait for.
  __device__ void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives at the barrier that lies at this address in a block of the cluster.
  __device__ void arrive_in(uint32_t block) const {
    asm volatile(
        "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(address),
        "r"(block)
        : "memory");
  }

  __device__ void copy(uint32_t to, const void* from, int bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::
            "r"(address),
        "r"(to), "l"(from), "r"(bytes)
        : "memory");
  }

  // The same into both blocks of a cluster, each of which counts the bytes at its own barrier.
  __device__ void multicast(uint32_t to, const void* from, int bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%1], [%2], %3, [%0], %4;" ::"r"(address),
        "r"(to), "l"(from), "r"(bytes), "h"(uint16_t{3})
        : "memory");
  }

  __device__ __forceinline__ void await(int parity) const {
    asm volatile(
        "{\n.reg .pred done;\n"
        "WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra WAIT;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

}  // namespace approx::cuda
