// Functors (see multiplier/functor.h) that choose their multiplier at run time. With them a general
// kernel is compiled once, where it would otherwise exist for every multiplier and every adder.
#pragma once

#include "multiplier/formulas.h"
#include "multiplier/functor.h"

namespace approx {

// Any table, and any built-in formula.
struct AnyIntegerProduct : IntegerOperands {
  const int32_t* table;  // [x][w], by bit pattern; null for a formula
  int x_bits, w_bits;    // of the table
  Formula formula;

  AL_HOST_DEVICE Sum operator()(Operand x, Operand w) const {
    if (!table) return formula(x, w);
    return table[(x & ((1 << x_bits) - 1)) << w_bits | (w & ((1 << w_bits) - 1))];
  }
};

}  // namespace approx
