#include "factor/factorise.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "factor/lattice.h"
#include "factor/search.h"
#include "factor/table.h"

namespace approx {
namespace {

using factor::Matrix;
using factor::Reals;
using factor::RealTerm;
using factor::Shifts;
using Start = std::vector<RealTerm>;

// The random trades tried from each start. Work is counted, not timed, so that results repeat.
constexpr int kMoves = 4000;

// The terms that the largest entry alone needs.
double terms_for_magnitude(const Matrix& matrix, Shifts shifts) {
  double largest = 0;
  for (const Reals& row : matrix) {
    for (const double value : row) largest = std::max(largest, std::abs(value));
  }
  return std::ceil(largest / (shifts.x ? 255 : 128) / (shifts.w ? 255 : 128));
}

// Adds the terms twice, reduced on their w sides and on their x sides, each time beside `fixed`.
void add_starts(std::vector<Start>& starts, Start terms, const Start& fixed) {
  for (const bool on_x : {false, true}) {
    if (on_x) factor::transpose(terms);
    if (!factor::reduce_basis(terms)) return;
    if (on_x) factor::transpose(terms);
    Start& start = starts.emplace_back(terms);
    start.insert(start.end(), fixed.begin(), fixed.end());
  }
}

// The basis itself, and the exact product beside a basis of the multiplier's error.
std::vector<Start> starts_from(Start basis, OperandSigns signs) {
  std::vector<Start> starts;
  add_starts(starts, basis, {});
  const Term codes = factor::exact_product(signs);
  RealTerm exact;
  for (int code = 0; code < kCodes; ++code) {
    exact.x[code] = codes.x[code] - codes.x[0];
    exact.w[code] = codes.w[code] - codes.w[0];
  }
  RealTerm& minus_exact = basis.emplace_back(RealTerm{.w = exact.w});
  factor::add_scaled(minus_exact.x, -1, exact.x);
  add_starts(starts, std::move(basis), {exact});
  return starts;
}

// The fewest terms that any start leads to, if that is at most max_terms.
std::optional<std::vector<Term>> find_terms(const Products& products, OperandSigns signs,
                                            Shifts shifts, int max_terms, int max_moves) {
  const Matrix matrix = factor::without_offsets(factor::remainder(products, {}), shifts);
  const double needed = terms_for_magnitude(matrix, shifts);
  if (needed > max_terms) return std::nullopt;
  const auto basis = factor::row_basis(matrix, max_terms);
  if (!basis) return std::nullopt;
  const int fewest = std::max(static_cast<int>(basis->size()), static_cast<int>(needed));

  const std::vector<Start> starts = starts_from(*basis, signs);
  std::optional<std::vector<Term>> best;
  for (const int moves : {0, max_moves}) {
    for (const Start& start : starts) {
      if (auto terms = factor::narrow_terms(start, shifts, max_terms, moves)) {
        best = std::move(terms);
        max_terms = static_cast<int>(best->size()) - 1;
        if (max_terms < fewest) return best;
      }
    }
  }
  return best;
}

// Adds the offsets that the terms leave, and checks every entry.
std::optional<Factors> complete(const Products& products, std::vector<Term> terms) {
  const Matrix rest = factor::remainder(products, terms);
  Reals by_x{};
  for (int x = 0; x < kCodes; ++x) by_x[x] = rest[x][0] - rest[0][0];
  auto factors = factor::with_offsets(std::move(terms), by_x, rest[0]);
  if (!factors) return std::nullopt;
  for (int x = 0; x < kCodes; ++x) {
    for (int w = 0; w < kCodes; ++w) {
      if (factor::evaluate(*factors, x, w) != products[x][w]) return std::nullopt;
    }
  }
  return factors;
}

}  // namespace

std::optional<Factors> factorise(const Products& products, OperandSigns signs) {
  const auto attempt = [&](Shifts shifts, int max_terms, int moves) -> std::optional<Factors> {
    auto terms = find_terms(products, signs, shifts, max_terms, moves);
    return terms ? complete(products, std::move(*terms)) : std::nullopt;
  };
  auto factors = attempt({.x = true, .w = true}, kMaxTerms, kMoves);
  if (!factors) return std::nullopt;
  // As many terms may do with no offset, with w_offset alone, or with x_offset alone.
  const auto count = static_cast<int>(factors->terms.size());
  // The more terms there are, the less an offset costs beside them and the shorter the search.
  const int moves = kMoves * 16 / std::max(count * count, 16);
  for (const Shifts shifts : {Shifts{}, Shifts{.x = true}, Shifts{.w = true}}) {
    if (auto plainer = attempt(shifts, count, moves)) return plainer;
  }
  return factors;
}

}  // namespace approx
