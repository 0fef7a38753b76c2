// The panel kernel, for any table. For a few k and a strip of columns it lays out the products of
// every possible code. Each code of a row then adds a whole strip of products with one load.
#include "cpu/tiles.h"

namespace approx::cpu {
namespace {

constexpr int kMaxWidth = 32;

// Codes are fetched a cache line at a time.
constexpr int kSlab = 64;

class PanelKernel {
 public:
  PanelKernel(const Gemm& gemm, int plane)
      : routines_(routines_of(gemm)),
        find_octets_(gemm.routines.find_octets),
        table_(gemm.multiplier.table().planes[gemm.columns.role][plane]) {}

  static const PanelRoutines& routines_of(const Gemm& gemm) {
    const Routines& all = gemm.routines;
    return gemm.columns.side.count <= all.narrow_panel.width ? all.narrow_panel : all.panel;
  }

  void operator()(const Tile<uint32_t>& tile, int64_t first, int64_t depth) const {
    thread_local Buffer<uint16_t> panel_buffer;
    thread_local Buffer<uint8_t> row_buffer, column_buffer;
    const int rows = tile.rows.count(), columns = tile.columns.count();
    const int64_t pitch = panel_pitch(routines_.width), line_bytes = tile.rows.copy_stride(kSlab);
    uint16_t* panel = panel_buffer.reserve(kPanelDepth * pitch);
    uint8_t* row_copy = row_buffer.reserve(rows * line_bytes);
    uint8_t* column_copy = column_buffer.reserve(columns * line_bytes);

    for (int64_t k = 0; k < depth; k += kSlab) {
      const auto count = static_cast<int>(lesser<int64_t>(kSlab, depth - k));
      const Slab row_codes = tile.rows.copy(0, rows, first + k, count, row_copy);
      const Slab column_codes = tile.columns.copy(0, columns, first + k, count, column_copy);

      // Lanes without a column repeat the last one, and their sums are never stored.
      const uint8_t* lanes[kMaxWidth];
      for (int lane = 0; lane < routines_.width; ++lane) {
        lanes[lane] =
            column_codes.codes + lesser(column_of(lane), columns - 1) * column_codes.stride;
      }
      for (int part = 0; part < count; part += kPanelDepth) {
        const int filled = lesser(kPanelDepth, count - part);
        const uint8_t* codes = row_codes.codes + part;
        const auto stride = static_cast<int>(row_codes.stride);

        // Real activations crowd around zero, so most of a panel need not be built.
        Octets octets[kPanelDepth];
        find_octets_(codes, stride, rows, octets);
        for (int i = 0; i < filled; ++i) {
          const uint16_t* tables[kMaxWidth];
          for (int lane = 0; lane < routines_.width; ++lane) {
            tables[lane] = table_[lanes[lane][part + i]];
          }
          routines_.build(tables, octets[i], panel + i * pitch);
        }
        routines_.add(panel, filled, codes, stride, rows, tile.sums);
      }
    }
  }

 private:
  int column_of(int lane) const {
    const int within = lane & (routines_.lanes - 1);
    return lane - within + within / 2 + within % 2 * (routines_.lanes / 2);
  }

  const PanelRoutines& routines_;
  decltype(Routines::find_octets) find_octets_;
  const uint16_t (*table_)[kCodes];
};

}  // namespace

void panel(Gemm gemm) {
  const Spec& spec = gemm.multiplier.spec;
  gemm.rows.side.constant += spec.table.base * gemm.depth();
  const int width = PanelKernel::routines_of(gemm).width;
  const Extent rows{kMaxLines, 16}, columns{width, width};
  if (!gemm.has_int64_sums && spec.table.planes == 1) {
    const PanelKernel kernel(gemm, 0);
    return for_each_tile<uint32_t>(
        gemm, rows, columns, [&](const Tile<uint32_t>& tile) { kernel(tile, 0, gemm.depth()); });
  }
  for_each_tile<int64_t>(gemm, rows, columns, [&](const Tile<int64_t>& tile) {
    for (int plane = 0; plane < spec.table.planes; ++plane) {
      add_in_rounds(tile, int64_t{1} << (16 * plane), PanelKernel(gemm, plane));
    }
  });
}

}  // namespace approx::cpu
