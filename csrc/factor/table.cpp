#include "factor/table.h"

#include <algorithm>
#include <utility>

namespace approx::factor {

Matrix remainder(const Products& products, const std::vector<Term>& terms) {
  Matrix matrix(kCodes);
  for (int x = 0; x < kCodes; ++x) {
    std::array<int32_t, kCodes> sums{};
    for (const Term& term : terms) {
      for (int w = 0; w < kCodes; ++w) sums[w] += term.x[x] * term.w[w];
    }
    for (int w = 0; w < kCodes; ++w) matrix[x][w] = static_cast<double>(products[x][w]) - sums[w];
  }
  return matrix;
}

Matrix without_offsets(Matrix matrix, Shifts shifts) {
  const Reals first_row = shifts.x ? matrix[0] : Reals{};
  for (Reals& row : matrix) {
    add_scaled(row, -1, first_row);
    const double first = shifts.w ? row[0] : 0;
    for (double& value : row) value -= first;
  }
  return matrix;
}

Term exact_product(OperandSigns signs) {
  Term term{};
  for (int code = 0; code < kCodes; ++code) {
    term.x[code] = static_cast<int8_t>(signs.x ? code : code + INT8_MIN);
    term.w[code] = static_cast<int8_t>(signs.w ? code : code + INT8_MIN);
  }
  return term;
}

std::optional<Factors> with_offsets(std::vector<Term> terms, const Reals& by_x, const Reals& by_w) {
  const auto [x_low, x_high] = std::ranges::minmax(by_x);
  const auto [w_low, w_high] = std::ranges::minmax(by_w);
  const double least = std::max(INT32_MIN - x_low, w_high - INT32_MAX);
  const double most = std::min(INT32_MAX - x_high, w_low - INT32_MIN);
  if (least > most) return std::nullopt;
  const double moved =
      std::clamp(x_low != x_high && w_low == w_high ? w_low : -by_x[0], least, most);

  Factors factors{.terms = std::move(terms)};
  for (int code = 0; code < kCodes; ++code) {
    factors.x_offset[code] = static_cast<int32_t>(by_x[code] + moved);
    factors.w_offset[code] = static_cast<int32_t>(by_w[code] - moved);
  }
  return factors;
}

int64_t evaluate(const Factors& factors, int x, int w) {
  int64_t sum = int64_t{factors.x_offset[x]} + factors.w_offset[w];
  for (const Term& term : factors.terms) sum += int64_t{term.x[x]} * term.w[w];
  return sum;
}

}  // namespace approx::factor
