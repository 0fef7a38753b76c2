// From a multiplier that has no 8-bit table to its functor.
#pragma once

#include <stdexcept>

#include "core/float_functors.h"
#include "core/integer_functors.h"
#include "core/multiplier.h"

namespace approx {

// The widths of a table's two operands add up to no more.
constexpr int kMostWideTableBits = 24;

Spec formula_spec(const Formula& formula);
Spec wide_table_spec(const int32_t* table, int x_bits, int w_bits, bool is_signed);
Spec float_spec(Family family, FloatKind kind, int kept, bool keeps_subnormals, int offset);

Formula formula_of(const Spec& spec);

// Whether the widths and parameters of a Spec that is_function() are in range.
bool is_valid_function(const Spec& spec);

// Both call visitor(functor).
template <class Visitor>
auto visit_integer_functor(const Multiplier& multiplier, const Visitor& visitor) {
  using enum FormulaKind;
  const Spec& spec = multiplier.spec;
  const IntegerOperands operands(spec.is_signed != 0);
  if (spec.family == Family::WideTable) {
    return visitor(WideTable{operands, static_cast<const int32_t*>(multiplier.data),
                             spec.x_format().bits, spec.w_format().bits});
  }
  const FormulaOperands base{operands, formula_of(spec)};
  if (SeparableFormula::suits(base.formula)) return visitor(SeparableFormula{base});
  const FormulaKind kind = base.formula.kind;
  if (kind == kMitchell) return visitor(KnownFormula<kMitchell>{base});
  if (kind == kKulkarni) return visitor(KnownFormula<kKulkarni>{base});
  if (kind == kArray) return visitor(KnownFormula<kArray>{base});
  if (kind == kSwappedArray) return visitor(KnownFormula<kSwappedArray>{base});
  throw std::logic_error("this FormulaKind has no functor; add it to visit_integer_functor");
}

template <class Visitor>
auto visit_float_functor(const Multiplier& multiplier, const Visitor& visitor) {
  const Spec& spec = multiplier.spec;
  if (spec.family == Family::MantissaSum) {
    return visitor(MantissaSum{static_cast<uint32_t>(spec.parameters[3])});
  }
  if (spec.family == Family::MantissaTable) {
    return visitor(MantissaTable{static_cast<const uint8_t*>(multiplier.data)});
  }
  return visitor(MantissaProduct{});
}

}  // namespace approx
