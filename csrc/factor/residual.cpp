// split_residual: tries steps and term counts until what the terms leave fits a byte.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "factor/factorise.h"
#include "factor/fit.h"
#include "factor/table.h"

namespace approx {
namespace {

using factor::Fit;
using factor::Matrix;

// Flattening seldom does better than halve the spread, so wider fits are not refined.
constexpr double kHopefulSpread = 2.2 * UINT8_MAX;

// A fit to the table less `base`, which is the exact product or nothing.
struct Candidate {
  std::vector<Term> base;
  Fit fit;
};

int64_t common_divisor(const Matrix& matrix) {
  int64_t divisor = 0;
  for (const auto& row : matrix) {
    for (const double value : row) divisor = std::gcd(divisor, static_cast<int64_t>(value));
    if (divisor == 1) break;
  }
  return std::max<int64_t>(divisor, 1);
}

// Completes the terms with offsets and bytes, if any exist. Keeping every entry within 255 steps of
// the offsets is a system of difference constraints, which Bellman-Ford solves.
std::optional<Residual> complete(const Products& products, std::vector<Term> terms, int64_t step) {
  constexpr int kMaxPasses = 24;
  const Matrix rest = factor::remainder(products, terms);
  const auto span = static_cast<double>(UINT8_MAX * step);
  // Starting from column 0 modulo the step, x_offset stays zero whenever it can.
  factor::Reals by_x{};
  factor::Reals by_w = rest[0];
  for (int x = 0; x < kCodes; ++x)
    by_x[x] = std::fmod(rest[x][0] - rest[0][0], static_cast<double>(step));
  bool settled = false;
  for (int pass = 0; pass < kMaxPasses && !settled; ++pass) {
    for (int x = 0; x < kCodes; ++x) {
      for (int w = 0; w < kCodes; ++w) by_w[w] = std::min(by_w[w], rest[x][w] - by_x[x]);
    }
    settled = true;
    for (int x = 0; x < kCodes; ++x) {
      for (int w = 0; w < kCodes; ++w) {
        if (rest[x][w] - by_w[w] - span <= by_x[x]) continue;
        by_x[x] = rest[x][w] - by_w[w] - span;
        settled = false;
      }
    }
  }
  if (!settled) return std::nullopt;

  auto factors = factor::with_offsets(std::move(terms), by_x, by_w);
  if (!factors) return std::nullopt;
  Residual residual{.factors = std::move(*factors), .step = static_cast<int32_t>(step)};
  for (int x = 0; x < kCodes; ++x) {
    for (int w = 0; w < kCodes; ++w) {
      const int64_t left = products[x][w] - factor::evaluate(residual.factors, x, w);
      residual.bytes[x][w] = static_cast<uint8_t>(left / step);
      if (left != step * residual.bytes[x][w]) return std::nullopt;
    }
  }
  return residual;
}

std::optional<Residual> complete(const Products& products, const Candidate& candidate) {
  std::vector<Term> terms = candidate.fit.terms();
  terms.insert(terms.begin(), candidate.base.begin(), candidate.base.end());
  return complete(products, std::move(terms), candidate.fit.step());
}

// Flattens the remainder until it fits, or until the gains are too small to get there.
std::optional<Residual> refine(const Products& products, Candidate candidate) {
  constexpr int kMaxPasses = 12;
  constexpr int kPatience = 8;
  constexpr double kNearSpread = 1.1 * UINT8_MAX;  // Better offsets may still gain the rest.
  double spread = candidate.fit.spread();
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    if (auto residual = complete(products, candidate)) return residual;
    candidate.fit.flatten();
    const double gain = spread - candidate.fit.spread();
    spread -= gain;
    if (pass > 0 && spread - kPatience * gain > kNearSpread) break;
  }
  return complete(products, candidate);
}

// A candidate for every step that a few terms can make divide the remainder.
std::vector<Candidate> candidates_for(const Products& products, OperandSigns signs) {
  std::vector<Candidate> candidates;
  for (const auto& base : {std::vector{factor::exact_product(signs)}, std::vector<Term>{}}) {
    const Matrix matrix =
        factor::without_offsets(factor::remainder(products, base), {.x = true, .w = true});
    const int64_t unit = common_divisor(matrix);
    const int max_terms = kMaxResidualTerms - static_cast<int>(base.size());
    for (int bits = 0; bits <= 8 && (unit << bits) <= INT32_MAX; ++bits) {
      auto fit = Fit::with_step(matrix, unit, bits, max_terms);
      if (!fit) break;
      candidates.push_back({.base = base, .fit = std::move(*fit)});
    }
  }
  return candidates;
}

}  // namespace

std::optional<Residual> split_residual(const Products& products, OperandSigns signs) {
  constexpr size_t kRefinedPerCount = 2;
  std::vector<Candidate> candidates = candidates_for(products, signs);
  // The GPU has kernels for these counts only.
  for (const int count : {0, 1, 2, 4, kMaxResidualTerms}) {
    std::vector<std::pair<double, const Candidate*>> hopeful;
    for (Candidate& candidate : candidates) {
      if (!candidate.fit.grow(count - static_cast<int>(candidate.base.size()))) continue;
      const double spread = candidate.fit.spread();
      if (spread <= kHopefulSpread) hopeful.emplace_back(spread, &candidate);
    }
    std::ranges::sort(hopeful);
    hopeful.resize(std::min(hopeful.size(), kRefinedPerCount));
    for (const auto& [spread, candidate] : hopeful) {
      if (auto residual = refine(products, *candidate)) return residual;
    }
  }
  return std::nullopt;
}

}  // namespace approx
