#include "cpu/tiles.h"

#include <type_traits>

#include "cpu/vectors.h"

namespace approx::cpu {
namespace {

// Equal tiles along the rows or the columns.
struct Cut {
  int lines, step, size = 0, tiles = 0;

  void into(int64_t parts) {
    size = static_cast<int>(round_up(ceil_div(int64_t{lines}, parts), step));
    tiles = static_cast<int>(ceil_div(int64_t{lines}, size));
  }

  // Returns false when the tiles cannot shrink.
  bool refine() {
    if (size <= step) return false;
    into(greater<int64_t>(tiles + 1, ceil_div(int64_t{lines}, size - step)));
    return true;
  }
};

// Large tiles reuse the most, so they shrink only until the threads have about equal shares. Of the
// cuts that do that, this takes the one whose busiest thread has the least to do.
void balance(Cut& rows, Cut& columns, int64_t groups, int threads) {
  constexpr int64_t kProductsToPrepareALine = 64;
  const auto is_even = [&](const Cut& down, const Cut& across) {
    const int64_t tasks = groups * down.tiles * across.tiles;
    return 8 * tasks >= 7 * round_up(tasks, threads);
  };
  const auto work = [&](const Cut& down, const Cut& across) {
    return ceil_div(groups * down.tiles * across.tiles, threads) *
           (int64_t{down.size} * across.size + kProductsToPrepareALine * (down.size + across.size));
  };
  const Cut tallest = rows;
  for (Cut across = columns;;) {
    Cut down = tallest;
    while (!is_even(down, across) && down.refine()) {
    }
    if (work(down, across) < work(rows, columns)) {
      rows = down;
      columns = across;
    }
    if (is_even(tallest, across) || !across.refine()) return;
  }
}

template <class Sum>
void select(const Operand& operand, int group, const Cut& cut, int64_t tile, Band& band,
            RowParamArrays<Sum>& lines) {
  const auto first = static_cast<int>(tile * cut.size);
  const int count = lesser(cut.size, cut.lines - first);
  if (!band.select(operand, group, first, count)) return;
  lines.fill(operand.side, group, first, count);
  if constexpr (!SumTraits<Sum>::kIsFloat) band.add_sums(lines);
}

template <class Sum>
void narrow(Epilogue epilogue, const Tile<Sum>& tile, const RowParamArrays<Sum>& rows,
            const RowParamArrays<Sum>& columns) {
  const int width = tile.columns.count();
  for (int r = 0; r < tile.rows.count(); ++r) {
    Sum* sums = tile.sums + r * tile.stride;
    const Sum offset = rows.table_offset[r];
    for (int c = 0; c < width; ++c) {
      sums[c] = epilogue.narrowed(sums[c], offset, columns.table_offset[c]);
    }
  }
}

template <class Sum>
void store_singly(const Epilogue& epilogue, const Tile<Sum>& tile, const RowParamArrays<Sum>& rows,
                  const RowParamArrays<Sum>& columns) {
  epilogue.with_store<Sum>([&](const auto& store) {
    for (int r = 0; r < tile.rows.count(); ++r) {
      const RowParams<Sum> row = rows[r];
      const Sum* sums = tile.sums + r * tile.stride;
      for (int c = 0; c < tile.columns.count(); ++c) store(sums[c], row, columns[c]);
    }
  });
}

// How many lines from `first` on are neighbours in the output.
int adjacent(const RowParamArrays<uint32_t>& lines, int first, int end) {
  int count = 1;
  while (first + count < end && lines.index[first + count] == lines.index[first] + count) ++count;
  return count;
}

// Vectors run along whichever side is adjacent in the output.
void store_tile(const Gemm& gemm, const Tile<uint32_t>& tile, const RowParamArrays<uint32_t>& rows,
                const RowParamArrays<uint32_t>& columns) {
  const int height = tile.rows.count(), width = tile.columns.count();
  const auto store = gemm.routines.store;
  if (width > 1 && gemm.columns.side.stride() == 1) {
    for (int c = 0, run = 0; c < width; c += run) {
      run = adjacent(columns, c, width);
      store(gemm.epilogue, {tile.sums + c, tile.stride, {&rows, 0, height}, {&columns, c, run}});
    }
  } else if (height > 1 && gemm.rows.side.stride() == 1) {
    constexpr int kAcross = 16;
    alignas(64) uint32_t turned[kAcross * kTurnedRows];
    for (int r = 0, run = 0; r < height; r += run) {
      run = adjacent(rows, r, lesser(height, r + kTurnedRows));
      for (int c = 0; c < width; c += kAcross) {
        const int across = lesser(kAcross, width - c);
        transpose(tile.sums + r * tile.stride + c, tile.stride, run, across, turned, kTurnedRows);
        store(gemm.epilogue, {turned, kTurnedRows, {&columns, c, across}, {&rows, r, run}});
      }
    }
  } else {
    store_singly(gemm.epilogue, tile, rows, columns);
  }
}

}  // namespace

template <class Sum>
void for_each_tile(const Gemm& gemm, Extent rows, Extent columns, const TileKernel<Sum>& kernel) {
  Cut down{gemm.rows.side.count, rows.step}, across{gemm.columns.side.count, columns.step};
  down.into(ceil_div(int64_t{down.lines}, rows.most));
  across.into(ceil_div(int64_t{across.lines}, columns.most));
  balance(down, across, gemm.groups, gemm.threads);

  // A stride of a multiple of 512 bytes would keep a tile's rows in a few cache sets.
  const int64_t stride = across.size + (across.size % 128 == 0 ? 16 : 0);
  const int64_t size = down.size * stride, per_group = int64_t{down.tiles} * across.tiles;
  run_workers(gemm.groups * per_group, gemm.threads, [&](Tasks& tasks) {
    thread_local Buffer<Sum> sum_buffer;
    thread_local Buffer<RowParamArrays<Sum>> line_buffer;
    RowParamArrays<Sum>* lines = line_buffer.reserve(2);
    Band row_band, column_band;
    const Tile<Sum> tile{row_band, column_band, sum_buffer.reserve(size), stride, size};
    for (int64_t task = 0; take(tasks, task);) {
      const auto group = static_cast<int>(task / per_group);
      select(gemm.rows, group, down, task % per_group / across.tiles, row_band, lines[0]);
      select(gemm.columns, group, across, task % across.tiles, column_band, lines[1]);
      std::fill_n(tile.sums, size, Sum{0});
      kernel(tile);
      if (gemm.epilogue.narrowing.exists()) narrow(gemm.epilogue, tile, lines[0], lines[1]);
      if constexpr (std::is_same_v<Sum, uint32_t>) {
        store_tile(gemm, tile, lines[0], lines[1]);
      } else {
        store_singly(gemm.epilogue, tile, lines[0], lines[1]);
      }
    }
  });
}

template void for_each_tile(const Gemm&, Extent, Extent, const TileKernel<uint32_t>&);
template void for_each_tile(const Gemm&, Extent, Extent, const TileKernel<int64_t>&);
template void for_each_tile(const Gemm&, Extent, Extent, const TileKernel<float>&);
template void for_each_tile(const Gemm&, Extent, Extent, const TileKernel<double>&);

}  // namespace approx::cpu
