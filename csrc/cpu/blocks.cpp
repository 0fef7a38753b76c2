#include "cpu/blocks.h"

namespace approx::cpu {

template <class Sum>
void for_each_block(const Gemm& gemm, const Blocking& blocking, BlockLoop loop,
                    const void* functor) {
  for_each_tile<Sum>(gemm, blocking.rows, blocking.columns, [&](const Tile<Sum>& tile) {
    thread_local Buffer<uint8_t> row_buffer, column_buffer;
    const int rows = tile.rows.count(), columns = tile.columns.count();
    const int64_t stride = tile.rows.copy_stride(blocking.depth);
    uint8_t* row_copy = row_buffer.reserve(rows * stride);
    uint8_t* column_copy = column_buffer.reserve(columns * stride);
    for (int64_t k = 0; k < gemm.depth(); k += blocking.depth) {
      const auto depth = static_cast<int>(lesser<int64_t>(blocking.depth, gemm.depth() - k));
      const Slab a = tile.rows.view(0, rows, k, depth, row_copy);
      const Slab b = blocking.packs_columns ? tile.columns.copy(0, columns, k, depth, column_copy)
                                            : tile.columns.view(0, columns, k, depth, column_copy);
      loop(
          functor,
          {{a.codes, a.stride, rows}, {b.codes, b.stride, columns}, depth, tile.sums, tile.stride});
    }
  });
}

template void for_each_block<uint32_t>(const Gemm&, const Blocking&, BlockLoop, const void*);
template void for_each_block<int64_t>(const Gemm&, const Blocking&, BlockLoop, const void*);
template void for_each_block<float>(const Gemm&, const Blocking&, BlockLoop, const void*);
template void for_each_block<double>(const Gemm&, const Blocking&, BlockLoop, const void*);

}  // namespace approx::cpu
