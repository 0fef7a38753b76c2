// The sizes that the CPU kernels and their planner share.
#pragma once

namespace approx::cpu {

// The most rows and columns of a kernel's tile.
struct TileSize {
  int rows, columns;
};

constexpr TileSize kReduceTile{32, 256}, kDirectTile{16, 512};
constexpr int kMaxLines = 2048;  // of any tile, and the rows of a panel's

// A strip of columns of so many words stays in the first-level cache, and the tile's rows in the
// second. The rows are a multiple of every row_step.
constexpr int kFactoredWords = 192;
constexpr TileSize kFactoredTile{384, 512};

// A panel holds entries[k][code][lane], 16 bits each, for so many values of k.
constexpr int kPanelDepth = 16;

// The rows that are transposed at once to be stored: 13 KiB, with no stride of a power of two.
constexpr int kTurnedRows = 208;

}  // namespace approx::cpu
