// The panel kernel of panel.cu with block scales, for tables that have no terms.
//
// A thread holds each output twice, as the sum of the present block and as the float32 total, so a
// tile has fewer rows. Entries have 16 bits: the terms that make 8 bits enough would have to join
// every block's sum before it is scaled.
#include "core/geometry.h"
#include "cuda/block_gemm.h"
#include "cuda/copies.cuh"
#include "cuda/launch.cuh"
#include "cuda/panel_entries.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256, kRows = kBlockPanelRows / kThreads, kColumns = kBlockPanelColumns;

struct Shared {
  uint4 entries[kCodes][2][kPanelChunk];  // One panel is read while the other is built.
  uint4 table[kCodes * kCodes / 8];
  uint4 codes[2][kBlockPanelRows / 2];  // each private to the thread that owns its two rows
  struct Chunk {
    uint8_t weights[kColumns][kPanelChunk];
    AffineParams params[kColumns];
  } chunks[4];
};

// A thread's rows come in pairs, so that one copy of 16 bytes brings the codes of both.
__device__ __forceinline__ int row_of(int r) {
  return (r / 2 * kThreads + threadIdx.x) * 2 + r % 2;
}

__global__ __launch_bounds__(kThreads,
                             1) void block_panel_kernel(const __grid_constant__ BlockGemm gemm,
                                                        const uint4* table,
                                                        Divisor chunks_per_block) {
  if constexpr (!kHasAsyncCopies) __trap();
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const BlockOperand &x = gemm.operands[kX], &w = gemm.operands[kW];
  // Columns run fastest, so that the blocks of a wave share their codes of x in the cache.
  const int thread = threadIdx.x, column = blockIdx.x % gemm.tiles(kW);
  const int64_t x_tile = blockIdx.x / gemm.tiles(kW), group = x_tile / gemm.tiles(kX);
  const int64_t w_tile = group * gemm.tiles(kW) + column;
  const int row = x_tile % gemm.tiles(kX) * kBlockPanelRows;
  const int chunks = gemm.depth / kPanelChunk, blocks = gemm.blocks();
  const int warp_rows = x.lines - row - thread / kWarp * 2 * kWarp;
  const auto* codes =
      reinterpret_cast<const uint2*>(x.expanded) + x_tile * chunks * kBlockPanelRows;
  const auto* row_params =
      reinterpret_cast<const AffineParams*>(x.params) + x_tile * blocks * kBlockPanelRows;

  const auto fetch_codes = [&](int chunk) {
    if constexpr (kHasAsyncCopies) {
#pragma unroll
      for (int r = 0; r < kRows && chunk < chunks; r += 2) {
        copy_async<16>(shared_address(&shared.codes[chunk % 2][row_of(r) / 2]),
                       codes + int64_t{chunk} * kBlockPanelRows + row_of(r));
      }
      commit_copies();
    }
  };
  // Committed with the next codes. Four threads copy the weights, and eight their parameters.
  const auto fetch_weights = [&](int chunk) {
    if constexpr (kHasAsyncCopies) {
      if (thread >= sizeof(Shared::Chunk) / 16 || chunk >= chunks) return;
      const int64_t block = w_tile * blocks + chunks_per_block.divide(chunk).quotient;
      const char* from = thread < 4 ? w.expanded + ((w_tile * chunks + chunk) * 4 + thread) * 16
                                    : w.params + (block * kColumns + thread - 4) * 16;
      copy_async<16>(shared_address(&shared.chunks[chunk % 4]) + 16 * thread, from);
    }
  };
  // Its two calls meet each other, which __syncthreads does not promise.
  const auto synchronise = [] {
    if constexpr (kHasAsyncCopies) await_copies<0>();
    asm volatile("barrier.sync 0;" ::: "memory");
  };
  const auto build = [&](int chunk) {
    const int k = thread % kPanelChunk, eighth = ShortEntries::spread(thread / kPanelChunk, k);
    uint4 entries[8];
    ShortEntries::gather(shared.table, &shared.chunks[chunk % 4].weights[0][k], eighth, entries);
#pragma unroll
    for (int i = 0; i < 8; ++i) shared.entries[8 * eighth + i][chunk % 2][k] = entries[i];
  };

  fetch_weights(0);
  fetch_weights(1);
  fetch_codes(0);
#pragma unroll 16
  for (int i = thread; i < kCodes * kCodes / 8; i += kThreads) shared.table[i] = __ldg(table + i);
  synchronise();

  // Half of the warps scale and build after the barrier, a panel ahead, and the others before it.
  // So one half always keeps shared memory busy with its look-ups.
  const bool is_ahead = thread < kThreads / 2;
  if (is_ahead) build(0);
  float totals[kRows][kColumns] = {};
  ShortEntries::Sums sums[kRows] = {};
  AffineParams own[kRows] = {};
#pragma unroll 1
  for (int chunk = 0, end = 0;; ++chunk) {
    if (is_ahead && chunk < chunks) synchronise();
    if (chunk == end) {
      if (chunk > 0) {
#pragma unroll
        for (int n = 0; n < kColumns; ++n) {
          const AffineParams other = shared.chunks[(chunk - 1) % 4].params[n];
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            uint32_t columns[kColumns];
            sums[r].unpack(columns);
            totals[r][n] = add_affine_block(totals[r][n], columns[n], own[r], other);
          }
        }
      }
      if (chunk == chunks) break;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        own[r] = row_params[row_of(r)];
        sums[r] = {};
      }
      row_params += kBlockPanelRows;
      end = min(chunk + chunks_per_block.value(), chunks);
    }
    if (chunk + is_ahead < chunks) build(chunk + is_ahead);
    if (!is_ahead) synchronise();
    fetch_weights(chunk + 2);
    fetch_codes(chunk + 1);

    const auto add_pair = [&](int r) {
      const uint4 pair = shared.codes[chunk % 2][row_of(r) / 2];
      const auto* panel = reinterpret_cast<const char*>(shared.entries[0][chunk % 2]);
      uint4 entries[8];
      look_up(panel, {pair.x, pair.y}, entries);
      sums[r].add(entries);
      look_up(panel, {pair.z, pair.w}, entries);
      sums[r + 1].add(entries);
    };
    // Without branches between the rows, the loads of one overlap the additions of another.
    if ((kRows - 2) * kThreads < warp_rows) {
#pragma unroll
      for (int r = 0; r < kRows; r += 2) add_pair(r);
    } else {
#pragma unroll
      for (int r = 0; r < kRows - 2; r += 2) {
        if (r * kThreads < warp_rows) add_pair(r);
      }
    }
  }

  const int first = column * kColumns, left = w.lines - first;
  const auto store = [&]<class Out>(Out) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int line = row + row_of(r);
      Out* out =
          static_cast<Out*>(gemm.out) + (group * x.group_lines + line) * w.group_lines + first;
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        if (line >= x.lines || n >= left) continue;
        const float total = totals[r][n];
        out[n] = static_cast<Out>(gemm.bias ? total + gemm.bias[group * w.group_lines + first + n]
                                            : total);
      }
    }
  };
  if (gemm.dtype == Dtype::Float32) return store(float{});
  if (gemm.dtype == Dtype::Float16) return store(Float16{});
  store(BFloat16{});
}

}  // namespace

void look_up_blocks(const BlockGemm& gemm, const Multiplier& multiplier) {
  const unsigned grid = gemm.groups * gemm.tiles(kX) * gemm.tiles(kW);
  launch({"block panel kernel", grid, kThreads, sizeof(Shared)}, block_panel_kernel, gemm,
         reinterpret_cast<const uint4*>(multiplier.table().planes[kW][0]),
         gemm.block / kPanelChunk);
}

}  // namespace approx::cuda
