// The panel kernel, for any table.
//
// For a chunk of 8 values of k and a few columns, a block builds in shared memory the panel
// P[code][k][column] = T[code][w[column][k]]. One 16-byte load then gives a row its products with
// all those columns. Shared-memory bandwidth is the limit, and a panel costs as much of it as 512
// rows do, so a tile is as tall as the registers allow.
//
// k alone picks the banks of an entry, and each lane visits the k of a chunk in its own order, so
// no load conflicts whatever the codes.
#include "cuda/copies.cuh"
#include "cuda/launch.cuh"
#include "cuda/panel_entries.cuh"
#include "cuda/stages.h"
#include "cuda/store.cuh"

namespace approx::cuda {
namespace {

struct PanelGrid {
  const void* table;
  Divisor chunks_per_tap;
  int tile_rows, row_tiles, column_tiles, chunks_per_split;
};

// Codes and weights arrive by asynchronous copies. Loads into registers would share the few
// scoreboards of a warp with its look-ups, which would then wait for global memory too.
template <int kEntryBytes>
struct Panels {
  // Two panels, interleaved so that a code is the second byte of its entries' address. One is read
  // while the other is built, which needs one barrier a chunk.
  uint4 entries[kCodes][2][kPanelChunk];
  uint2 codes[panel_rows(kEntryBytes)];  // each private to the thread that owns the row
  uint8_t weights[4][16][kPanelChunk];   // [chunk % 4][column][k]
};
static_assert(sizeof(Panels<1>) == panel_bytes(1) && sizeof(Panels<2>) == panel_bytes(2));

template <class Entries>
class PanelBlock {
  using Shared = Panels<Entries::kBytes>;
  static constexpr int kColumns = panel_columns(Entries::kBytes);
  static constexpr int kRows = panel_rows(Entries::kBytes) / kPanelThreads;  // of a thread
  static constexpr int kHalf = kRows / 2;

 public:
  __device__ PanelBlock(const Stage& stage, const PanelGrid& grid, Shared& panels, int tile)
      : p_(stage), grid_(grid), panels_(panels) {
    // Columns run fastest, so that the blocks of a wave share their codes of x in the cache.
    column_ = tile % grid.column_tiles * kColumns;
    row_ = tile / grid.column_tiles % grid.row_tiles * grid.tile_rows;
    group_ = tile / grid.column_tiles / grid.row_tiles;
    row_end_ = min(row_ + grid.tile_rows, p_.rows);
    x_ = reinterpret_cast<const uint2*>(p_.x.of_group<uint8_t>(group_));
    warp_rows_ = row_end_ - row_ - threadIdx.x / kWarp * kWarp;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int row = min(row_ + r * kPanelThreads + static_cast<int>(threadIdx.x), row_end_ - 1);
      pixels_[r] = p_.window.first_pixel(row);
      pin(pixels_[r]);
    }
  }

  __device__ __forceinline__ void multiply(const void* table) {
    const int first = blockIdx.y * grid_.chunks_per_split;
    end_ = min(first + grid_.chunks_per_split, p_.window.taps * grid_.chunks_per_tap.value());
    for (int ahead = 0; ahead < 3; ++ahead) fetch_weights(first + ahead);
    fetch_codes<0>(first);
    fetch_codes<kHalf>(first);
    await_copies<0>();
    __syncthreads();

#pragma unroll 1
    for (int chunk = first; chunk < end_; ++chunk) {
      build(table, chunk);
      __syncthreads();
      fetch_weights(chunk + 3);
      add_rows<0>(chunk);
      add_rows<kHalf>(chunk);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void store() {
    constexpr int kRowsAtOnce = kRows / 4;
    using Staging = Tile<uint32_t, kRowsAtOnce * kPanelThreads, kColumns, kPanelThreads>;
    static_assert(sizeof(Staging) <= sizeof(Shared));
    auto& staging = reinterpret_cast<Staging&>(panels_);
#pragma unroll 1
    for (int part = 0, row = row_; row < row_end_; ++part, row += kRowsAtOnce * kPanelThreads) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r / kRowsAtOnce != part) continue;
        sums_[r].unpack(staging.sums[r % kRowsAtOnce * kPanelThreads + threadIdx.x]);
      }
      staging.store(p_, {group_, row, row_end_, column_, blockIdx.y == 0}, part > 0);
      __syncthreads();
    }
  }

 private:
  __device__ bool has_row(int r) const { return r * kPanelThreads < warp_rows_; }

  template <int kFirst>
  __device__ __forceinline__ void fetch_codes(int chunk) {
    const auto [tap, block] = grid_.chunks_per_tap.divide(chunk);
    const uint2* x = x_ + (block * p_.x.pixels + p_.window.tap_pixel(tap));
#pragma unroll
    for (int r = kFirst; r < kFirst + kHalf; ++r) {
      if (chunk < end_ && has_row(r))
        copy_async<8>(shared_address(&panels_.codes[r * kPanelThreads + threadIdx.x]),
                      x + pixels_[r]);
    }
    commit_copies();
  }

  // These join the next batch of codes.
  __device__ __forceinline__ void fetch_weights(int chunk) {
    if (threadIdx.x >= kColumns || chunk >= end_) return;
    const int column = min(column_ + static_cast<int>(threadIdx.x), p_.columns - 1);
    const auto [tap, block] = grid_.chunks_per_tap.divide(chunk);
    const int at = (column * p_.window.taps + tap) * p_.padded_channels + block * kPanelChunk;
    copy_async<8>(shared_address(panels_.weights[chunk % 4][threadIdx.x]),
                  p_.w.of_group<uint8_t>(group_) + at);
  }

  // A thread builds the entries of 8 codes for one k.
  __device__ __forceinline__ void build(const void* table, int chunk) {
    const int k = threadIdx.x % kPanelChunk;
    const int eighth = Entries::spread(threadIdx.x / kPanelChunk, k);
    uint4 entries[8] = {};
    if (grid_.chunks_per_tap.divide(chunk).remainder * kPanelChunk + k < p_.channels) {
      Entries::gather(table, &panels_.weights[chunk % 4][0][k], eighth, entries);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) panels_.entries[8 * eighth + i][chunk % 2][k] = entries[i];
  }

  // Adds up half of the rows, while their next codes are on the way.
  template <int kFirst>
  __device__ __forceinline__ void add_rows(int chunk) {
    await_copies<1>();
    uint2 codes[kHalf];
#pragma unroll
    for (int r = 0; r < kHalf; ++r) {
      if (has_row(kFirst + r)) codes[r] = panels_.codes[(kFirst + r) * kPanelThreads + threadIdx.x];
    }
    fetch_codes<kFirst>(chunk + 1);

    const char* panel = reinterpret_cast<const char*>(panels_.entries[0][chunk % 2]);
    const auto add = [&](int r) {
      uint4 entries[8];
      look_up(panel, codes[r], entries);
      sums_[kFirst + r].add(entries);
    };
    // Without branches between the rows, the loads of one overlap the additions of another.
    if (has_row(kFirst + kHalf - 1)) {
#pragma unroll
      for (int r = 0; r < kHalf; ++r) add(r);
    } else {
#pragma unroll
      for (int r = 0; r < kHalf - 1; ++r) {
        if (has_row(kFirst + r)) add(r);
      }
    }
  }

  const Stage& p_;
  const PanelGrid& grid_;
  Shared& panels_;
  int group_, row_, row_end_, column_, warp_rows_, end_;
  const uint2* x_;
  uint32_t pixels_[kRows];
  typename Entries::Sums sums_[kRows] = {};
};

// A block stays resident and takes tile after tile, so it copies the table only once.
template <class Entries, bool kSharedTable>
__device__ __forceinline__ void run_tiles(const Stage& stage, const PanelGrid& grid) {
  extern __shared__ uint4 shared[];
  auto& panels = *reinterpret_cast<Panels<Entries::kBytes>*>(shared);
  const auto* table = static_cast<const uint4*>(grid.table);
  if constexpr (kSharedTable) {
    uint4* copy = shared + panel_bytes(Entries::kBytes) / 16;
#pragma unroll 16
    for (int i = 0; i < table_bytes(Entries::kBytes) / 16; i += kPanelThreads) {
      copy[i + threadIdx.x] = __ldg(table + i + threadIdx.x);
    }
    table = copy;
  }
  const int tiles = stage.groups * grid.row_tiles * grid.column_tiles;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    PanelBlock<Entries> block(stage, grid, panels, tile);
    block.multiply(table);
    block.store();
  }
}

template <class Entries, bool kSharedTable>
__global__ __launch_bounds__(kPanelThreads,
                             1) void panel_kernel(const __grid_constant__ Stage stage,
                                                  const __grid_constant__ PanelGrid grid) {
  if constexpr (kHasAsyncCopies) {
    run_tiles<Entries, kSharedTable>(stage, grid);
  } else {
    __trap();  // The GPU was made to run the code of an older one.
  }
}

template <class Entries>
void launch_panel(const Stage& p, const void* table, const PanelSettings& settings,
                  const Device& device) {
  const int chunks_per_tap = ceil_div(p.channels, kPanelChunk);
  const int chunks = p.window.taps * chunks_per_tap;
  const PanelGrid grid{.table = table,
                       .chunks_per_tap = chunks_per_tap,
                       .tile_rows = settings.tile_rows,
                       .row_tiles = ceil_div(p.rows, settings.tile_rows),
                       .column_tiles = ceil_div(p.columns, panel_columns(Entries::kBytes)),
                       .chunks_per_split = ceil_div(chunks, settings.splits)};
  const int tiles = p.groups * grid.row_tiles * grid.column_tiles;
  const dim3 blocks(settings.splits > 1 ? tiles : lesser(tiles, device.processors),
                    ceil_div(chunks, grid.chunks_per_split));
  const int bytes =
      panel_bytes(Entries::kBytes) + (settings.shared_table ? table_bytes(Entries::kBytes) : 0);
  launch({"panel kernel", blocks, kPanelThreads, bytes},
         settings.shared_table ? panel_kernel<Entries, true> : panel_kernel<Entries, false>, p,
         grid);
}

}  // namespace

void panel(const Stage& stage, const uint16_t* table, const PanelSettings& settings,
           const Device& device) {
  launch_panel<ShortEntries>(stage, table, settings, device);
}

void panel(const Stage& stage, const uint8_t* table, const PanelSettings& settings,
           const Device& device) {
  launch_panel<ByteEntries>(stage, table, settings, device);
}

}  // namespace approx::cuda
