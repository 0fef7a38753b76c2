// What the CUDA kernels and their planner agree on: each kernel's tile sizes and settings.
//
// Where `swapped` is set, the weights are the kernel's rows and the activations its columns.
#pragma once

#include <variant>

#include "core/accumulator.h"
#include "core/kernel.h"
#include "core/portable.h"
#include "multiplier/multiplier.h"

namespace approx::cuda {

// The widest load. Kernels that use it need the channels padded to whole vectors.
constexpr int kVectorBytes = 16;

constexpr int table_bytes(int entry_bytes) { return kCodes * kCodes * entry_bytes; }

struct ReduceSettings {
  static constexpr Kernel kKernel = Kernel::Reduce;
  int warps_per_output = 1;   // a power of two
  bool shared_table = false;  // 16-bit table entries are copied to shared memory
};

constexpr int kDepthwiseTaps = 49;  // at most

struct DirectSettings {
  static constexpr Kernel kKernel = Kernel::Direct;
  bool depthwise = false;  // the form for a fused layer, with the groups as its channels
};

struct TiledSettings {
  static constexpr Kernel kKernel = Kernel::Tiled;
  int tile_size = 64;  // rows, and columns, of a block: 64, or for floats also 128
};

// A factored block: one warpgroup, which takes 64 codes of every row in a step.
constexpr int kFactoredRows = 128, kFactoredStep = 64;

struct FactoredSettings {
  static constexpr Kernel kKernel = Kernel::Factored;
  bool swapped = false;
  bool wgmma = false;     // in place of mma
  int tile_columns = 64;  // 64 or 128
  int splits = 1;         // split-K: blocks that share an output
  int rounds = 1;         // launches that share K, to bound the scratch memory
};

// The most shared memory of a factored block.
constexpr int factored_bytes(bool wgmma, int tile_columns) {
  return (wgmma ? (32 + tile_columns / 2) << 10 : tile_columns == 64 ? 48 << 10 : 73 << 10) + 32;
}

// The dense form multiplies operands that are both expanded in memory: slabs of 128 lines, a step
// of 128 bytes at a time. Rows and columns are padded to whole tiles.
constexpr int kDenseLines = 128, kDenseStepBytes = 128, kDenseTile = 256;

// The codes whose terms fill 16 bytes.
inline int dense_unit(const Spec& spec) { return spec.is_float() ? 8 : 16; }

struct DenseSettings {
  static constexpr Kernel kKernel = Kernel::Factored;
  bool wgmma = false;       // in place of mma
  int steps_per_round = 1;  // bounds the scratch memory, and keeps integer sums within 32 bits
  int rounds = 1;
};

// The factored kernel walks K once for every `width` terms, which share a 32-bit word.
struct Passes {
  int width, count;

  explicit constexpr Passes(int64_t terms)
      : width(terms <= 1   ? 1
              : terms == 2 ? 2
                           : 4),
        count(static_cast<int>(ceil_div(greater<int64_t>(terms, 1), width))) {}

  constexpr int terms() const { return width * count; }
};

// A panel block: each thread owns rows, and reads 16 bytes of products for each of 8 codes a chunk.
constexpr int kPanelThreads = 256, kPanelChunk = 8;

constexpr int panel_columns(int entry_bytes) { return 16 / entry_bytes; }
// The sums of a thread take 128 registers.
constexpr int panel_rows(int entry_bytes) {
  return kPanelThreads * 128 / panel_columns(entry_bytes);
}
// Two panels, a chunk of the rows' codes, and four of the columns'.
constexpr int panel_bytes(int entry_bytes) {
  return (2 * kCodes * 16 + panel_rows(entry_bytes) + 4 * 16) * kPanelChunk;
}

struct PanelSettings {
  static constexpr Kernel kKernel = Kernel::Panel;
  bool swapped = false;
  bool shared_table = false;  // the table is copied to shared memory
  int tile_rows = 0;          // a multiple of 32, up to panel_rows()
  int splits = 1;             // split-K: blocks that share an output
};

// A table as a few terms on the tensor cores, plus a residual that a panel holds in 8-bit entries.
// Both launches have the same `swapped`.
struct ResidualSettings {
  static constexpr Kernel kKernel = Kernel::Panel;
  FactoredSettings factored;
  PanelSettings panel;
};

// The tiles of the ordered kernel, and the shared memory of a block that holds a table.
constexpr int kChainedTile = 128, kGeneralRows = 32, kGeneralColumns = 64;
constexpr int kOrderedSharedBytes = table_bytes(2) + (32 << 10);

struct OrderedSettings {
  static constexpr Kernel kKernel = Kernel::Ordered;
  // The first two serve every multiplier and accumulator. The others are chains: they have no tree,
  // and keep 32-bit sums in registers.
  enum class Path : uint8_t { Direct, General, Terms, SharedPlane, GlobalPlane, Floats };
  Path path;
};

// Whether the sums of a float accumulator are float16 or bfloat16, to nearest.
constexpr bool rounds_to_16_bits(const AccumulatorSpec& a) {
  return a.rounding == Rounding::Nearest && a.exponent_bits + a.bits == 15 &&
         (a.exponent_bits == 5 || a.exponent_bits == 8);
}

using Settings = std::variant<OrderedSettings, ReduceSettings, DirectSettings, TiledSettings,
                              FactoredSettings, DenseSettings, PanelSettings, ResidualSettings>;

}  // namespace approx::cuda
