// A term of any width, and how far it is from fitting int8.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "factor/lattice.h"

namespace approx::factor {

// The search keeps the products of a term below this, so that its arithmetic stays within int32.
constexpr int64_t kMaxEntry = int64_t{1} << 29;

using Integers = std::array<int32_t, kCodes>;

// One side of a term, with its common divisor taken out.
struct OperandParams {
  Integers values{};
  int32_t low = 0, high = 0;
  bool may_shift = false;

  [[nodiscard]] int64_t magnitude() const;

  // The length of the range that share * values need: around zero, unless the side may shift.
  // They fit int8 when this is at most kByteWidth.
  [[nodiscard]] double width(int64_t share) const;
};

constexpr double kByteWidth = 255;

// scale * x * w, which is stored as (x_share * x) * (scale / x_share * w).
struct WideTerm {
  OperandParams x, w;
  int64_t scale = 0, x_share = 1;
  double x_width = 0, w_width = 0;

  WideTerm() = default;
  WideTerm(const Integers& x_values, const Integers& w_values, Shifts shifts);

  // These replace scale * side by the values, and leave the other side as it is.
  void set_x(const Integers& values);
  void set_w(const Integers& values);

  [[nodiscard]] int64_t w_share() const { return scale / x_share; }
  [[nodiscard]] bool within_limit() const;
  [[nodiscard]] bool fits() const { return x_width <= kByteWidth && w_width <= kByteWidth; }

  // What the search minimises. It is small for a term that fits and grows with the excess.
  [[nodiscard]] double cost() const;

  // Two narrower terms with the same sum. The term must not fit.
  [[nodiscard]] std::pair<WideTerm, WideTerm> limbs() const;

  // The term in int8, moved there by a constant on a side that may shift. It must fit.
  [[nodiscard]] Term narrowed() const;

 private:
  void balance();
  [[nodiscard]] WideTerm transposed() const;
};

}  // namespace approx::factor
