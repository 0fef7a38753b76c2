// From a multiplier to its functor. Each function here calls visitor(functor).
#pragma once

#include <stdexcept>

#include "multiplier/float_functors.h"
#include "multiplier/integer_functors.h"
#include "multiplier/multiplier.h"

namespace approx {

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
  return visitor(ExactProduct<float>{});
}

// For a Spec that is_function(), apart from a C model, which each device loads in its own way.
template <class Visitor>
void visit_function(const Multiplier& multiplier, const Visitor& visitor) {
  if (multiplier.spec.is_float()) return visit_float_functor(multiplier, visitor);
  visit_integer_functor(multiplier, visitor);
}

// For Family::ExactFloat, on operands of a floating-point dtype.
template <class Visitor>
void visit_exact_product(Dtype dtype, const Visitor& visitor) {
  visit_float(dtype, [&](auto type) { visitor(ExactProduct<decltype(type)>{}); });
}

// For Family::Table.
template <int kMajor, class Visitor>
void visit_byte_table(const Multiplier& multiplier, bool has_int64_sums, const Visitor& visitor) {
  const int32_t* table = multiplier.table().products[kMajor][0];
  if (has_int64_sums) return visitor(ByteTable<int32_t, int64_t, kMajor>{table});
  visitor(ByteTable<int32_t, uint32_t, kMajor>{table});
}

}  // namespace approx
