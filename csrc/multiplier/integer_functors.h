// The functors of the integer multipliers.
#pragma once

#include <type_traits>

#include "multiplier/formulas.h"
#include "multiplier/functor.h"
#include "multiplier/multiplier.h"

namespace approx {

// A table of up to 8 x 8 bits, in one of TableData's forms. Operand kMajor selects the table's row,
// so a loop in which its code stays the same reads within one row.
template <class Entry, class Accumulator, int kMajor = kX>
struct ByteTable {
  using Code = uint8_t;
  using Sum = Accumulator;
  using Operand = uint8_t;
  using Product = std::conditional_t<sizeof(Entry) == 2, int32_t, Sum>;

  static constexpr int kTableBytes = kCodes * kCodes * sizeof(Entry);

  const Entry* table;

  AL_HOST_DEVICE Operand decode_x(Code code) const { return code; }
  AL_HOST_DEVICE Operand decode_w(Code code) const { return code; }
  AL_HOST_DEVICE Product operator()(Operand x, Operand w) const {
    const Operand row = kMajor == kX ? x : w, column = kMajor == kX ? w : x;
#ifdef __CUDA_ARCH__  // Addresses have 64 bits, but a GPU's registers only 32.
    return static_cast<Product>(table[row * kCodes + column]);
#else
    return static_cast<Product>((table + row * kCodes)[column]);
#endif
  }
};

// A table with an operand of more than 8 bits.
struct WideTable : IntegerOperands {
  const int32_t* products;  // [x][w], by bit pattern
  int x_bits, w_bits;

  AL_HOST_DEVICE Operand decode_x(Code code) const {
    return (code & ((1 << x_bits) - 1)) << w_bits;
  }
  AL_HOST_DEVICE Operand decode_w(Code code) const { return code & ((1 << w_bits) - 1); }
  AL_HOST_DEVICE Sum operator()(Operand x, Operand w) const { return products[x + w]; }
};

struct FormulaOperands : IntegerOperands {
  Formula formula;

  // Once it knows the kind, the compiler shares the work on each operand among a tile's products.
  template <FormulaKind kKind>
  AL_HOST_DEVICE Formula known() const {
    Formula copy = formula;
    copy.kind = kKind;
    return copy;
  }
};

template <FormulaKind kKind>
struct KnownFormula : FormulaOperands {
  AL_HOST_DEVICE Sum operator()(Operand x, Operand w) const { return known<kKind>()(x, w); }
};

// A formula that changes each operand by itself, and then multiplies exactly.
struct SeparableFormula : FormulaOperands {
  static bool suits(const Formula& formula) {
    return formula.kind == FormulaKind::kDrum || (formula.is_array() && formula.columns == 0);
  }

  AL_HOST_DEVICE Operand decode_x(Code code) const {
    return decode(IntegerOperands::decode_x(code), FormulaKind::kSwappedArray, formula.x_format);
  }
  AL_HOST_DEVICE Operand decode_w(Code code) const {
    return decode(IntegerOperands::decode_w(code), FormulaKind::kArray, formula.w_format);
  }
  AL_HOST_DEVICE Sum operator()(Operand x, Operand w) const { return Sum{x} * w; }

 private:
  // What becomes of an operand is its product with 1. It selects the rows of an `own_array`.
  AL_HOST_DEVICE Operand decode(Operand value, FormulaKind own_array, CodeFormat format) const {
    if (formula.kind == FormulaKind::kDrum) {
      return static_cast<Operand>(known<FormulaKind::kDrum>()(value, 1));
    }
    Formula array = known<FormulaKind::kArray>();
    array.w_format = format;
    array.columns = 0;
    return formula.kind == own_array ? static_cast<Operand>(array(1, value)) : value;
  }
};

}  // namespace approx
