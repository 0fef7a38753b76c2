// Fits a few int8 terms to a matrix, so that they leave a small multiple of a step.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "factor/lattice.h"

namespace approx::factor {

// One side of a term. An entry may change by multiples of `grid` without changing the term modulo
// the step.
struct GridSide {
  Reals values{};
  double grid = 1;
};

struct GridTerm {
  GridSide x, w;
};

class Fit {
 public:
  // An empty fit for step = unit * 2^bits, if max_terms can leave multiples of that step. Every
  // entry of the matrix must be a multiple of the unit.
  static std::optional<Fit> with_step(const Matrix& matrix, int64_t unit, int bits, int max_terms);

  [[nodiscard]] int64_t step() const { return step_; }
  [[nodiscard]] std::vector<Term> terms() const;

  // The distance from the least to the greatest entry that is left, in steps.
  [[nodiscard]] double spread() const;

  // Adds terms up to the count, each fitted by least squares. False when the step needs more.
  bool grow(int count);

  // One pass of small changes to the terms that draw in the extremes of what is left.
  void flatten();

 private:
  Fit(Matrix matrix, int64_t step, std::vector<GridTerm> required);
  void add(GridTerm term);

  // What the terms and some real-valued offsets leave.
  Matrix rest_;
  int64_t step_;
  std::vector<GridTerm> required_, terms_;
};

}  // namespace approx::factor
