// From a multiplier that has no 8-bit table to its functor.
#pragma once

#include <stdexcept>

#include "multiplier/float_functors.h"
#include "multiplier/integer_functors.h"
#include "multiplier/multiplier.h"

namespace approx {

// Both call visitor(functor).
template <class Visitor>
auto visit_integer_functor(const Multiplier& multiplier, const Visitor& visitor) {
  using enum FormulaKind;
  const Spec& spec = multiplier.spec;
  const IntegerOperands operands(spec.x, spec.w);
  if (spec.family == Family::WideTable) {
    return visitor(WideTable{operands, static_cast<const int32_t*>(multiplier.data), spec.x.bits,
                             spec.w.bits});
  }
  const FormulaOperands base{operands, {spec.formula, spec.x, spec.w}};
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
    return visitor(MantissaSum{static_cast<uint32_t>(spec.floats.offset)});
  }
  if (spec.family == Family::MantissaTable) {
    return visitor(MantissaTable{static_cast<const uint8_t*>(multiplier.data)});
  }
  return visitor(MantissaProduct{});
}

}  // namespace approx
