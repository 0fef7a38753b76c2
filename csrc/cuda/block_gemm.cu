// The GEMM with block scales, for Hopper. block_gemm.h describes its operands.
//
// A thread holds each output twice: as the sum of the present block, and as the float32 total. So
// a warpgroup covers only 64 x 128 outputs, and it leaves the tensor cores idle while it scales a
// block. Three warpgroups fill those gaps for each other. One thread of a fourth fetches for them,
// and two thread blocks share their rows by multicast, since the L2 cache could not feed each
// alone.
#include "cuda/bands.cuh"
#include "cuda/block_gemm.h"
#include "cuda/launch.cuh"
#include "cuda/pairs.cuh"
#include "cuda/tensor_cores.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 3 * kGroupThreads;  // that multiply
constexpr int kStages = 5, kSums = kBlockColumns / 2;
constexpr int kRowBytes = kBlockRows * kBlockStepBytes;
constexpr int kColumnBytes = kBlockColumns * kBlockStepBytes;

struct Shared {
  struct Slot {
    char rows[kRowBytes], columns[kColumnBytes];
    // Of the blocks that end in this step.
    AffineParams row_params[kBlockRows], column_params[kBlockColumns];
  } slots[kStages];
  uint64_t full[kStages], empty[kStages];
};
static_assert(sizeof(Shared::Slot) % 1024 == 0, "the swizzle needs aligned slots");

// The two thread blocks of a pair take neighbouring columns.
struct Tile : BandedTile<8> {
  __device__ explicit Tile(const BlockGemm& gemm)
      : BandedTile(blockIdx.x / 2, gemm.tiles(kX), gemm.tiles(kW) / 2) {
    column = 2 * column + blockIdx.x % 2;
  }
};

__device__ __forceinline__ void fetch(const BlockGemm& gemm, Shared& shared) {
  const Tile tile(gemm);
  const int steps = gemm.steps(), blocks = gemm.blocks(), slices = gemm.slices();
  const int x_bytes = kBlockRows * gemm.param_bytes(), w_bytes = kBlockColumns * gemm.param_bytes();
  const int64_t x_tile = tile.group * gemm.tiles(kX) + tile.row;
  const int64_t w_tile = tile.group * gemm.tiles(kW) + tile.column;
  const int half = blockIdx.x % 2 * kRowBytes / 2;
  const char* x = gemm.operands[kX].expanded + x_tile * steps * kRowBytes + half;
  const char* w = gemm.operands[kW].expanded + w_tile * steps * kColumnBytes;
  const char* x_params = gemm.operands[kX].params + x_tile * blocks * x_bytes;
  const char* w_params = gemm.operands[kW].params + w_tile * blocks * w_bytes;
  for (int step = 0, ended = 0; step < steps; ++step, x += kRowBytes, w += kColumnBytes) {
    const int ending = min(kSlicesPerStep * (step + 1) / slices, blocks) - ended;
    Shared::Slot& slot = shared.slots[step % kStages];
    const Barrier full{shared_address(&shared.full[step % kStages])};
    Barrier{shared_address(&shared.empty[step % kStages])}.await((step / kStages + 1) % 2);
    full.expect(kRowBytes + kColumnBytes + ending * (x_bytes + w_bytes));
    full.multicast(shared_address(slot.rows) + half, x, kRowBytes / 2);
    full.copy(shared_address(slot.columns), w, kColumnBytes);
    if (ending == 0) continue;
    full.copy(shared_address(slot.row_params), x_params, ending * x_bytes);
    full.copy(shared_address(slot.column_params), w_params, ending * w_bytes);
    x_params += ending * x_bytes;
    w_params += ending * w_bytes;
    ended += ending;
  }
}

// A thread's sums are those of two rows, 8 apart, and of two adjacent columns in every eight.
__device__ __forceinline__ int first_row() {
  return threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
}
__device__ __forceinline__ int first_column() { return threadIdx.x % 4 * 2; }

// Adds the sums of the slot's block number `index` to the totals.
template <bool kIsAffine, class Sum>
__device__ __forceinline__ void add_sums(const Shared::Slot& slot, int index,
                                         const Sum (&sums)[kSums], float (&totals)[kSums]) {
  if constexpr (kIsAffine) {
    const AffineParams rows[2] = {slot.row_params[first_row()], slot.row_params[first_row() + 8]};
#pragma unroll
    for (int n = 0; n < kSums / 2; ++n) {
      const AffineParams w = slot.column_params[n / 2 * 8 + first_column() + n % 2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int i = n / 2 * 4 + 2 * r + n % 2;
        totals[i] = add_affine_block(totals[i], sums[i], rows[r], w);
      }
    }
  } else {
    const float* x = &slot.row_params[0].scale + index * kBlockRows + first_row();
    const float* w = &slot.column_params[0].scale + index * kBlockColumns + first_column();
    const float rows[2] = {x[0], x[8]};
#pragma unroll
    for (int n = 0; n < kSums / 4; ++n) {
      const auto columns = Vector<float, 2>::load(w + 8 * n);
#pragma unroll
      for (int i = 4 * n; i < 4 * n + 4; ++i) {
        using Signed = std::conditional_t<std::is_same_v<Sum, float>, float, int32_t>;
        const auto sum = static_cast<float>(static_cast<Signed>(sums[i]));
        totals[i] = add_block(totals[i], sum, rows[i / 2 % 2], columns[i % 2]);
      }
    }
  }
}

template <class Out>
__device__ __forceinline__ void store(const BlockGemm& gemm, const float (&totals)[kSums]) {
  const Tile tile(gemm);
  const BlockOperand &x = gemm.operands[kX], &w = gemm.operands[kW];
  const int row = tile.row * kBlockRows + first_row();
  const int column = tile.column * kBlockColumns + first_column(), left = w.lines - column;
  const float* bias = gemm.bias + tile.group * w.group_lines + column;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (row + 8 * r >= x.lines) continue;
    Out* out = static_cast<Out*>(gemm.out) +
               (tile.group * x.group_lines + row + 8 * r) * w.group_lines + column;
    const bool is_aligned = Vector<Out, 2>::is_aligned(out);
#pragma unroll
    for (int n = 0; n < kBlockColumns; n += 8) {
      const auto value = [&](int i) {
        const float total = totals[n / 2 + 2 * r + i];
        return static_cast<Out>(gemm.bias ? total + __ldg(bias + n + i) : total);
      };
      if (is_aligned && n + 1 < left) {
        Vector<Out, 2>{value(0), value(1)}.store_whole(out + n);
      } else {
        if (n < left) out[n] = value(0);
        if (n + 1 < left) out[n + 1] = value(1);
      }
    }
  }
}

template <class Sum, bool kIsAffine>
__device__ __forceinline__ void multiply(const BlockGemm& gemm, Shared& shared) {
  const int blocks = gemm.blocks(), slices = gemm.slices(), lane = threadIdx.x % kWarp;
  // The shuffle shows the compiler that a warp agrees on it, so it stays in a uniform register.
  const uint32_t own_rows = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0) * kRowBytes / 3;
  Sum sums[kSums] = {};
  float totals[kSums] = {};
  int stage = -1, parity = 0, slice = kSlicesPerStep;  // the slices of this stage that are issued
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
#pragma unroll
    for (Sum& sum : sums) pin(sum);
#pragma unroll 1
    for (int done = 0; done < slices; ++done, ++slice) {
      int finished = -1;
      if (slice == kSlicesPerStep) {
        finished = stage;
        slice = 0;
        if (++stage == kStages) stage = 0, parity ^= 1;
        Barrier{shared_address(&shared.full[stage])}.await(parity);
      }
      const uint32_t from = shared_address(&shared.slots[stage]) + 32 * slice;
      Wgmma::begin();
      wgmma(sums, swizzled_at(from + own_rows), swizzled_at(from + kRowBytes), done);
      Wgmma::end();
      if (finished >= 0 && lane < 2)
        Barrier{shared_address(&shared.empty[finished])}.arrive_in(lane);
    }
    Wgmma::drain();
#pragma unroll
    for (Sum& sum : sums) pin(sum);
    const int index = slices == 1 ? slice - 1 : slice > slices ? 1 : 0;
    add_sums<kIsAffine>(shared.slots[stage], index, sums, totals);
  }
  if (gemm.dtype == Dtype::Float32) return store<float>(gemm, totals);
  if (gemm.dtype == Dtype::Float16) return store<Float16>(gemm, totals);
  store<BFloat16>(gemm, totals);
}

template <class Sum, bool kIsAffine>
__global__ AL_IN_PAIRS __launch_bounds__(kThreads + kGroupThreads, 1) void block_gemm_kernel(
    const __grid_constant__ BlockGemm gemm) {
  if constexpr (kHasWgmma) {
    extern __shared__ __align__(1024) char swizzled[];
    auto& shared = *reinterpret_cast<Shared*>(swizzled);
    if (threadIdx.x < kStages) {
      Barrier{shared_address(&shared.full[threadIdx.x])}.start(1);
      Barrier{shared_address(&shared.empty[threadIdx.x])}.start(2 * kThreads / kWarp);
      fence_async_proxy();
    }
    sync_pair();
    // Neither thread block may exit while the other can still reach its barriers.
    if (threadIdx.x >= kThreads) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
      if (threadIdx.x == kThreads) fetch(gemm, shared);
      __syncwarp();
      sync_pair();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
      multiply<Sum, kIsAffine>(gemm, shared);
      __syncwarp();
      sync_pair();
    }
  } else {
    __trap();
  }
}

}  // namespace

void multiply_blocks(const BlockGemm& gemm) {
  const auto kernel = gemm.is_float    ? block_gemm_kernel<float, false>
                      : gemm.is_affine ? block_gemm_kernel<uint32_t, true>
                                       : block_gemm_kernel<uint32_t, false>;
  const unsigned grid = gemm.groups * gemm.tiles(kX) * gemm.tiles(kW);
  launch({"block GEMM", grid, kThreads + kGroupThreads, sizeof(Shared)}, kernel, gemm);
}

}  // namespace approx::cuda
