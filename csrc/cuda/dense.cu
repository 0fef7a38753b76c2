// The dense form of the factored kernel: a plain GEMM of operands that were expanded in memory.
//
// Its cost is in proportion to the terms, and its elements may be int8 or bfloat16. A launch covers
// one round of the expanded K. Rounds hand their sums on through memory in the order of the
// threads' own registers, which needs no atomics and is the same from run to run.
#include "cuda/bands.cuh"
#include "cuda/dense.cuh"
#include "cuda/fragments.cuh"
#include "cuda/launch.cuh"
#include "cuda/pairs.cuh"
#include "cuda/tensor_cores.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256;  // that multiply

struct DenseGrid {
  DenseRound round;
  int row_tiles, column_tiles;  // of what a block, or on Hopper a pair of blocks, covers at a time
};

template <class Sum>
using Accumulator = std::conditional_t<SumTraits<Sum>::kIsFloat, float, uint32_t>;

// In lines.
struct Place : BandedTile<8> {
  __device__ Place(const DenseGrid& grid, int index, int size)
      : BandedTile(index, grid.row_tiles, grid.column_tiles) {
    row *= size;
    column *= size;
  }
};

// The first step of the slab that holds a line.
__device__ const char* slab_of(const void* expanded, int lines, int steps, int group, int line) {
  const int64_t slab = (int64_t{group} * round_up(lines, kDenseTile) + line) / kDenseLines;
  return static_cast<const char*>(expanded) + slab * steps * kSlabBytes;
}

// Adds the sums of earlier rounds to part number `part` of the whole output. Returns false after
// handing the result on to the next round.
template <class Sum>
__device__ __forceinline__ bool add_rounds(const DenseRound& round, int64_t part, int thread,
                                           const Accumulator<Sum> (&own)[16], Sum (&sums)[16]) {
  constexpr int kCount = 16 / sizeof(Sum), kVectors = 16 / kCount;
  auto* kept =
      static_cast<Vector<Sum, kCount>*>(round.partial) + part * kVectors * kThreads + thread;
  Vector<Sum, kCount> vectors[kVectors] = {};
  if (!round.is_first) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = kept[v * kThreads];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    Sum& sum = vectors[i / kCount][i % kCount];
    if constexpr (sizeof(Sum) == 8) {
      sum += static_cast<int32_t>(own[i]) * (int64_t{1} << round.shift);
    } else {
      sum += own[i];
    }
    sums[i] = sum;
  }
  if (round.is_last) return true;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) kept[v * kThreads] = vectors[v];
  return false;
}

// Hopper. A block covers 128 x 256 outputs with two warpgroups, and one thread of a third fetches
// for them. Two blocks share their columns by multicast, since the L2 cache could not feed each
// alone. They stay resident, so the next tile's operands arrive while this one is stored.
template <class Sum>
struct Resident {
  static constexpr int kStages = 4, kStageBytes = 3 * kSlabBytes;

  char slots[kStages][kStageBytes];  // a slab of rows, and two of columns
  TileParams<Sum, kDenseLines, kDenseTile> params;
  uint64_t full[kStages], empty[kStages];
};

__device__ __forceinline__ void sync_multipliers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

template <class Sum>
__device__ __forceinline__ void fetch_tiles(const Stage& stage, const DenseGrid& grid,
                                            Resident<Sum>& shared) {
  using R = Resident<Sum>;
  const DenseRound& round = grid.round;
  const int rank = blockIdx.x % 2, tiles = stage.groups * grid.row_tiles * grid.column_tiles;
  uint32_t count = 0;
  for (int tile = blockIdx.x / 2; tile < tiles; tile += gridDim.x / 2) {
    const Place place(grid, tile, kDenseTile);
    const int own = rank * kDenseLines;
    const char* x = slab_of(round.rows, stage.rows, round.steps, place.group, place.row + own);
    const char* w =
        slab_of(round.columns, stage.columns, round.steps, place.group, place.column + own);
    for (int step = 0; step < round.steps; ++step, ++count, x += kSlabBytes, w += kSlabBytes) {
      const uint32_t slot = count % R::kStages, to = shared_address(shared.slots[slot]);
      const Barrier full{shared_address(&shared.full[slot])};
      Barrier{shared_address(&shared.empty[slot])}.await((count / R::kStages + 1) % 2);
      full.expect(R::kStageBytes);
      full.copy(to, x, kSlabBytes);
      full.multicast(to + (1 + rank) * kSlabBytes, w, kSlabBytes);
    }
  }
}

template <class Sum>
__device__ __forceinline__ void multiply_tiles(const Stage& stage, const DenseGrid& grid,
                                               const Destination& to, Resident<Sum>& shared) {
  using R = Resident<Sum>;
  const DenseRound& round = grid.round;
  const int rank = blockIdx.x % 2, tiles = stage.groups * grid.row_tiles * grid.column_tiles;
  const int thread = threadIdx.x, lane = thread % kWarp;
  const uint32_t slots = shared_address(shared.slots),
                 own_rows = thread / kGroupThreads * kSlabBytes / 2;
  const Quantiser quantiser = to.tail.quantiser();
  const auto release = [&](uint32_t count) {
    if (lane < 2) Barrier{shared_address(&shared.empty[count % R::kStages])}.arrive_in(lane);
  };

  uint32_t count = 0;
#pragma unroll 1
  for (int tile = blockIdx.x / 2; tile < tiles; tile += gridDim.x / 2) {
    const Place place(grid, tile, kDenseTile);
    const int row = place.row + rank * kDenseLines;
    if (round.is_last) {
      if (thread < kDenseLines) {
        prefetch_residual(stage, to, place.group, row + thread, place.column, kDenseTile);
      }
      sync_multipliers();
      shared.params.template fill<kThreads>(stage, place.group, row, place.column, thread);
      sync_multipliers();
    }
    if (!round.is_first) {
      const char* kept = static_cast<const char*>(round.partial) +
                         (int64_t{2} * tile + rank) * kDenseLines * kDenseTile * sizeof(Sum);
#pragma unroll
      for (int i = 0; i < sizeof(Sum); ++i) prefetch(kept + (i * kThreads + thread) * 128);
    }

    Accumulator<Sum> sums[kDenseTile / 2] = {};
#pragma unroll
    for (auto& sum : sums) pin(sum);
#pragma unroll 1
    for (int step = 0; step < round.steps; ++step, ++count) {
      const uint32_t slot = count % R::kStages, from = slots + slot * R::kStageBytes;
      Barrier{shared_address(&shared.full[slot])}.await(count / R::kStages % 2);
      const uint64_t x = swizzled_at(from + own_rows), w = swizzled_at(from + kSlabBytes);
      Wgmma::begin();
#pragma unroll
      for (int k = 0; k < kDenseStepBytes / 16; k += 2) wgmma(sums, x + k, w + k);
      Wgmma::end();
      if (step > 0) release(count - 1);
    }
    Wgmma::drain();
    release(count - 1);
#pragma unroll
    for (auto& sum : sums) pin(sum);

#pragma unroll 1
    for (int part = 0; part < kDenseTile / 32 && place.column + 32 * part < stage.columns; ++part) {
      Accumulator<Sum> own[16];
      Sum totals[16];
      select_part(sums, part, own);
      if (add_rounds(round, (int64_t{2} * tile + rank) * (kDenseTile / 32) + part, thread, own,
                     totals)) {
        const int first = thread / kWarp * 16 + lane / 4;
        shared.params.store(stage, to, quantiser, first, first + 8, 32 * part, totals);
      }
    }
  }
}

template <class Sum>
__global__ AL_IN_PAIRS __launch_bounds__(kThreads + kGroupThreads, 1) void dense_wgmma_kernel(
    const __grid_constant__ Stage stage, const __grid_constant__ DenseGrid grid,
    const __grid_constant__ Destination to) {
  if constexpr (kHasWgmma) {
    extern __shared__ __align__(1024) char swizzled[];
    auto& shared = *reinterpret_cast<Resident<Sum>*>(swizzled);
    if (threadIdx.x < Resident<Sum>::kStages) {
      Barrier{shared_address(&shared.full[threadIdx.x])}.start(1);
      Barrier{shared_address(&shared.empty[threadIdx.x])}.start(2 * kThreads / kWarp);
      fence_async_proxy();
    }
    sync_pair();
    // Neither block may exit while the other can still reach its barriers.
    if (threadIdx.x >= kThreads) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (threadIdx.x == kThreads) fetch_tiles(stage, grid, shared);
      __syncwarp();
      sync_pair();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      multiply_tiles(stage, grid, to, shared);
      sync_pair();
    }
  } else {
    __trap();
  }
}

// Ampere and later. A block covers 128 x 128 outputs, and each of its warps 32 x 64. Three stages
// fit the cards that have 100 KiB.
constexpr int kMmaStages = 3, kMmaStageBytes = 2 * kSlabBytes;

template <class Sum>
__global__ __launch_bounds__(kThreads) void dense_mma_kernel(
    const __grid_constant__ Stage stage, const __grid_constant__ DenseGrid grid,
    const __grid_constant__ Destination to) {
  if constexpr (kHasAsyncCopies) {
    extern __shared__ __align__(1024) char swizzled[];
    const DenseRound& round = grid.round;
    const Place place(grid, blockIdx.x, kDenseLines);
    const uint32_t slots = shared_address(swizzled);
    const char* x = slab_of(round.rows, stage.rows, round.steps, place.group, place.row);
    const char* w = slab_of(round.columns, stage.columns, round.steps, place.group, place.column);
    const auto fetch = [&](int step) {
      const uint32_t slot = slots + step % kMmaStages * kMmaStageBytes;
#pragma unroll
      for (int i = 0; i < kSlabBytes && step < round.steps; i += 16 * kThreads) {
        const int at = i + 16 * threadIdx.x;
        copy_async<16>(slot + at, x + int64_t{step} * kSlabBytes + at);
        copy_async<16>(slot + kSlabBytes + at, w + int64_t{step} * kSlabBytes + at);
      }
      commit_copies();
    };

    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const int row = warp / 2 * 32, column = warp % 2 * 64;
    Accumulator<Sum> sums[64] = {};  // 32 for each 16 rows
    for (int step = 0; step < kMmaStages - 1; ++step) fetch(step);
#pragma unroll 1
    for (int step = 0; step < round.steps; ++step) {
      await_copies<kMmaStages - 2>();
      __syncthreads();
      fetch(step + kMmaStages - 1);
      const uint32_t slot = slots + step % kMmaStages * kMmaStageBytes;
#pragma unroll
      for (int unit = 0; unit < kDenseStepBytes / 16; unit += 2) {
        uint32_t a[2][4], b[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          load_matrices(slot + slab_offset(row + 16 * half + lane % 16, unit + lane / 16), a[half]);
        }
#pragma unroll
        for (int n = 0; n < 64; n += 16) {
          const int line = column + n + lane / 16 * 8 + lane % 8;
          load_matrices(slot + kSlabBytes + slab_offset(line, unit + lane / 8 % 2), b);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            mma(sums + i % 2 * 32 + n / 2 + i / 2 * 4, a[i % 2], b + i / 2 * 2);
          }
        }
      }
    }

    auto& params = *reinterpret_cast<TileParams<Sum, kDenseLines, kDenseLines>*>(swizzled);
    const Quantiser quantiser = to.tail.quantiser();
    __syncthreads();
    if (round.is_last) {
      params.template fill<kThreads>(stage, place.group, place.row, place.column, threadIdx.x);
      __syncthreads();
    }
#pragma unroll 1
    for (int part = 0; part < 4; ++part) {
      Accumulator<Sum> own[16];
      Sum totals[16];
      select_part(sums, part, own);
      if (add_rounds(round, int64_t{4} * blockIdx.x + part, threadIdx.x, own, totals)) {
        const int first = row + part / 2 * 16 + lane / 4;
        params.store(stage, to, quantiser, first, first + 8, column + part % 2 * 32, totals);
      }
    }
  } else {
    __trap();
  }
}

}  // namespace

template <class Sum>
void dense(const Stage& p, const DenseRound& round, bool has_wgmma, const Device& device,
           const Tail* tail) {
  const int size = has_wgmma ? kDenseTile : kDenseLines;
  const DenseGrid grid{round, ceil_div(p.rows, size), ceil_div(p.columns, size)};
  const unsigned tiles = p.groups * grid.row_tiles * grid.column_tiles;
  if (has_wgmma) {
    const unsigned blocks = 2 * lesser<unsigned>(tiles, device.processors / 2);
    launch({"dense kernel", blocks, kThreads + kGroupThreads, sizeof(Resident<Sum>)},
           dense_wgmma_kernel<Sum>, p, grid, Destination(p, tail));
  } else {
    launch({"dense kernel", tiles, kThreads, kMmaStages * kMmaStageBytes}, dense_mma_kernel<Sum>, p,
           grid, Destination(p, tail));
  }
}

template void dense<uint32_t>(const Stage&, const DenseRound&, bool, const Device&, const Tail*);
template void dense<int64_t>(const Stage&, const DenseRound&, bool, const Device&, const Tail*);
template void dense<float>(const Stage&, const DenseRound&, bool, const Device&, const Tail*);

}  // namespace approx::cuda
