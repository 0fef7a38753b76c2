#include "core/functions.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace approx {

Spec formula_spec(const Formula& f) {
  Spec spec{.family = Family::Formula,
            .is_signed = f.is_signed,
            .x_bits = f.x_bits,
            .w_bits = f.w_bits,
            .parameters = {static_cast<int64_t>(f.kind), f.first_row, f.rows, f.columns, f.k}};
  if (!is_valid_function(spec)) throw std::invalid_argument("a parameter is out of range");
  // Only DRUM can pass the largest exact product, and it grows with its operands.
  const auto extreme = [](CodeFormat format) {
    return format.is_signed ? format.lowest() : format.highest();
  };
  const int x = extreme(spec.x_format()), w = extreme(spec.w_format());
  spec.largest = std::max(int64_t{x} * w, std::abs(f(x, w)));
  return spec;
}

Spec wide_table_spec(const int32_t* table, int x_bits, int w_bits, bool is_signed) {
  const auto [lo, hi] = std::ranges::minmax(std::span(table, size_t{1} << (x_bits + w_bits)));
  return {.family = Family::WideTable,
          .is_signed = is_signed,
          .x_bits = x_bits,
          .w_bits = w_bits,
          .largest = std::max(-int64_t{lo}, int64_t{hi})};
}

Spec float_spec(Family family, FloatKind kind, int kept, bool keeps_subnormals, int offset) {
  return {.family = family,
          .parameters = {static_cast<int64_t>(kind), kept, keeps_subnormals, offset}};
}

Formula formula_of(const Spec& spec) {
  const auto at = [&](int i) { return static_cast<int32_t>(spec.parameters[i]); };
  return {.kind = static_cast<FormulaKind>(at(0)),
          .is_signed = spec.is_signed != 0,
          .x_bits = spec.x_format().bits,
          .w_bits = spec.w_format().bits,
          .first_row = at(1),
          .rows = at(2),
          .columns = at(3),
          .k = at(4)};
}

FloatFormat Spec::float_format() const {
  if (!is_function() || !is_float()) return {};
  return {static_cast<FloatKind>(parameters[0]), static_cast<int>(parameters[1]),
          parameters[2] != 0};
}

bool is_valid_function(const Spec& spec) {
  const auto up_to = [&](int i, auto most) {
    return 0 <= spec.parameters[i] && spec.parameters[i] <= static_cast<int64_t>(most);
  };
  if (spec.is_float()) {
    return up_to(0, FloatKind::kE5M2) && up_to(1, kMantissaBits) && up_to(3, 1 << kMantissaBits);
  }
  if (std::min(spec.x_bits, spec.w_bits) < 2 || std::max(spec.x_bits, spec.w_bits) > 16) {
    return false;
  }
  if (spec.family == Family::WideTable) return spec.x_bits + spec.w_bits <= kMostWideTableBits;
  return spec.family != Family::Formula ||
         (up_to(0, static_cast<int>(FormulaKind::kCount) - 1) && up_to(1, 15) &&
          up_to(2, 16 - spec.parameters[1]) && up_to(3, 31) && up_to(4, 16));
}

}  // namespace approx
