// What the CPU kernels and their planner agree on: each kernel's tile sizes and settings.
//
// Where `swapped` is set, the weights are the kernel's rows and the activations its columns.
#pragma once

#include <variant>

#include "core/device.h"
#include "core/kernel.h"

namespace approx::cpu {

// The most rows and columns of a kernel's tile.
struct TileSize {
  int rows, columns;
};

constexpr TileSize kReduceTile{32, 256}, kDirectTile{16, 512};
constexpr int kMaxLines = 2048;  // of any tile, and the rows of a panel's

// The factored kernel's blocking of K, in 32-bit words: a strip of columns then stays in L1, and
// the tile's rows in L2. The rows are a multiple of every FactoredRoutines::row_step.
constexpr int kFactoredWords = 192;
constexpr TileSize kFactoredTile{384, 512};

// A panel holds entries[k][code][lane], 16 bits each, for so many values of k.
constexpr int kPanelDepth = 16;

// The rows that are transposed at once to be stored: 13 KiB, with no stride of a power of two.
constexpr int kTurnedRows = 208;

struct ReduceSettings {
  static constexpr Kernel kKernel = Kernel::Reduce;
  Isa isa;
};

struct DirectSettings {
  static constexpr Kernel kKernel = Kernel::Direct;
  Isa isa;
};

struct TiledSettings {
  static constexpr Kernel kKernel = Kernel::Tiled;
  Isa isa;
  bool swapped;
};

struct FactoredSettings {
  static constexpr Kernel kKernel = Kernel::Factored;
  Isa isa;
  bool swapped;
};

struct PanelSettings {
  static constexpr Kernel kKernel = Kernel::Panel;
  Isa isa;
  bool swapped;
};

// The ordered kernel sums a strip of columns side by side, as wide as Routines::panel.
constexpr int kOrderedLanes = 32;

struct OrderedSettings {
  static constexpr Kernel kKernel = Kernel::Ordered;
  Isa isa;
  bool swapped;
  bool has_panel;  // of a table's products, with 32-bit sums
};

using Settings = std::variant<OrderedSettings, ReduceSettings, DirectSettings, TiledSettings,
                              FactoredSettings, PanelSettings>;

}  // namespace approx::cpu
