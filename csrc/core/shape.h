// The sizes and properties of a GEMM, without its pointers: all that a plan may depend on.
#pragma once

#include <cstdint>

#include "core/accumulator.h"

namespace approx {

struct Shape {
  int64_t groups = 1, rows = 1, columns = 1, channels = 1, taps = 1;
  int code_bytes = 1;
  bool can_swap = true;    // row m reads pixel m alone
  bool is_scaled = false;  // the output is real, not raw sums
  // An operand's zero point is multiplied by the sums of the other operand's codes.
  bool x_has_zero_point = false, w_has_zero_point = false;
  bool has_int64_sums = false;    // a sum, with its zero-point terms, may pass 32 bits
  AccumulatorSpec accumulator{};  // exact, unless the order of the sum matters
  bool is_narrowed = false;       // by the epilogue, which must then see whole sums

  int64_t pixels = 0;              // of the padded images of one group
  bool rows_are_adjacent = false;  // in the output

  // Of a fused layer: whether it has a tail, and the tile for which its weights come expanded.
  bool has_tail = false;
  int expanded_tile = 0;

  int64_t depth() const { return channels * taps; }
  // A kernel that swaps the operands takes the weights as its rows.
  int64_t kernel_rows(bool swapped) const { return swapped ? columns : rows; }
  int64_t kernel_columns(bool swapped) const { return swapped ? rows : columns; }
  bool operator==(const Shape&) const = default;
};

}  // namespace approx
