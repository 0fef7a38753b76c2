// From a multiplier to the functor that the general ordered kernels take.
#pragma once

#include "accumulator/products.h"
#include "multiplier/float_functors.h"
#include "multiplier/multiplier.h"

namespace approx {

// For a multiplier on integers that is not compiled.
inline AnyIntegerProduct any_integer_product(const Multiplier& multiplier) {
  const Spec& spec = multiplier.spec;
  const IntegerOperands operands(spec.x, spec.w);
  const Formula formula{spec.formula, spec.x, spec.w};
  if (spec.family == Family::Table) {
    return {operands, multiplier.table().products[kX][0], 8, 8, formula};
  }
  const auto* table = static_cast<const int32_t*>(multiplier.data);
  return {operands, spec.family == Family::WideTable ? table : nullptr, spec.x.bits, spec.w.bits,
          formula};
}

// Any built-in multiplier on floats. An exact one gives float32 products.
struct AnyFloatProduct : FloatOperands {
  Family family;
  MantissaSum sum;
  MantissaTable table;

  explicit AnyFloatProduct(const Multiplier& multiplier)
      : family(multiplier.spec.family),
        sum{static_cast<uint32_t>(multiplier.spec.floats.offset)},
        table{static_cast<const uint8_t*>(multiplier.data)} {}

  AL_HOST_DEVICE float operator()(float x, float w) const {
    if (family == Family::MantissaSum) return multiply_codes(sum, x, w);
    if (family == Family::MantissaTable) return multiply_codes(table, x, w);
    return rounded_product(x, w);
  }
};

// The dtype of the encoded operands. Exact floats keep that of the output.
inline Dtype code_dtype(const Spec& spec, Dtype out) {
  if (spec.family == Family::ExactFloat) return out;
  return spec.is_float() ? Dtype::Float32 : spec.is_function() ? Dtype::Int16 : Dtype::Int8;
}

}  // namespace approx
