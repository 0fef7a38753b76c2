// A GEMM with block scales on Hopper, over operands that are expanded in memory.
//
// An expanded operand is [group][tile][step][line][128 bytes]. Its K runs over the blocks, within a
// block over the terms, and within a term over the codes. Zeros fill a block up to whole slices of
// 32 bytes, which one instruction takes. Its parameters are [group][tile][block][line].
// For the panel kernel it is just the codes, as [group][tile][chunk][line][8 bytes].
#pragma once

#include "core/block_scales.h"
#include "multiplier/multiplier.h"

namespace approx::cuda {

// The lines of x and of w that a thread block covers. Two of those share their lines of x.
constexpr int kBlockRows = 192, kBlockColumns = 128, kBlockStepBytes = 128, kSlicesPerStep = 4;
constexpr int kBlockPanelRows = 2048, kBlockPanelColumns = 8;

// What a line adds to a block's sum, if there are zero points or table offsets. Else it is a scale.
struct alignas(16) AffineParams {
  float scale;
  int32_t table_offset, minus_zero_point, code_sum;
};

AL_HOST_DEVICE float add_affine_block(float total, uint32_t sum, const AffineParams& x,
                                      const AffineParams& w) {
  const auto bracket =
      static_cast<int32_t>(sum + x.table_offset + w.table_offset + x.minus_zero_point * w.code_sum +
                           w.minus_zero_point * x.code_sum);
  return add_block(total, static_cast<float>(bracket), x.scale, w.scale);
}

struct BlockOperand {
  const char* codes;  // [group][line][depth]
  Element element;
  Scales scales;         // by line and by the operand's own block
  int blocks_per_scale;  // of the sum's
  int lines;
  int64_t group_lines;  // from one group to the next

  // In scratch memory.
  char *expanded = nullptr, *params = nullptr;
  float* boosts = nullptr;  // like params: the powers of two that bring float terms into float16
};

struct BlockGemm {
  BlockOperand operands[2];
  int groups, depth, block;
  int terms;
  bool is_float, is_affine, is_panel;
  const float* bias;  // by line of w, or null
  void* out;          // [group][line of x][line of w], with the operands' group_lines
  Dtype dtype;

  AL_HOST_DEVICE int tile_lines(int side) const {
    if (is_panel) return side == kX ? kBlockPanelRows : kBlockPanelColumns;
    return side == kX ? kBlockRows : kBlockColumns;
  }
  AL_HOST_DEVICE int tiles_at_once(int side) const { return side == kX || is_panel ? 1 : 2; }
  AL_HOST_DEVICE int tiles(int side) const {
    return round_up(ceil_div(operands[side].lines, tile_lines(side)), tiles_at_once(side));
  }
  AL_HOST_DEVICE int blocks() const { return ceil_div(depth, block); }
  AL_HOST_DEVICE int units_per_term() const { return block / (is_float ? 8 : 16); }
  // A stage has room for four blocks' scales, but for only one block's AffineParams.
  AL_HOST_DEVICE int slices() const {
    return greater(ceil_div(terms * units_per_term(), 2), is_affine ? kSlicesPerStep : 1);
  }
  AL_HOST_DEVICE int steps() const {
    return is_panel ? ceil_div(depth, kBlockStepBytes)
                    : ceil_div(blocks() * slices(), kSlicesPerStep);
  }
  AL_HOST_DEVICE int param_bytes() const { return is_affine ? 16 : 4; }
  int64_t line_bytes() const {
    return int64_t{steps()} * kBlockStepBytes + int64_t{blocks()} * (param_bytes() + 4);
  }
};

// Fills an operand's scratch memory.
void expand_blocks(const BlockGemm& gemm, int side, const Multiplier& multiplier);

void multiply_blocks(const BlockGemm& gemm);
void look_up_blocks(const BlockGemm& gemm, const Multiplier& multiplier);

}  // namespace approx::cuda
