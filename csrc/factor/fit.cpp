#include "factor/fit.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

namespace approx::factor {
namespace {

bool in_int8(double value) { return INT8_MIN <= value && value <= INT8_MAX; }

// The largest divisor that is not above the square root, or at least fits int8.
int64_t smaller_share(int64_t scale) {
  int64_t best = 1;
  for (int64_t share = 2; share <= INT8_MAX && share * share <= scale; ++share) {
    if (scale % share == 0) best = share;
  }
  return best;
}

// scale * x * w, where x and w matter only modulo `modulus`.
GridTerm grid_term(int64_t scale, int modulus, const Reals& x, const Reals& w) {
  const auto side = [modulus](int64_t share, const Reals& residues) {
    GridSide result{.grid = static_cast<double>(share * modulus)};
    for (int i = 0; i < kCodes; ++i) {
      const double residue = 2 * residues[i] < modulus ? residues[i] : residues[i] - modulus;
      result.values[i] = static_cast<double>(share) * residue;
    }
    return result;
  };
  const int64_t share = smaller_share(scale);
  return {.x = side(share, x), .w = side(scale / share, w)};
}

// Terms that equal the matrix modulo unit * 2^bits. Eliminating on the entry with the fewest
// factors of two, as for the Smith normal form, gives the fewest.
std::optional<std::vector<GridTerm>> congruent_terms(const Matrix& matrix, int64_t unit, int bits,
                                                     int max_terms) {
  const int mask = (1 << bits) - 1;
  std::vector<std::array<uint8_t, kCodes>> low(kCodes);
  for (int x = 0; x < kCodes; ++x) {
    for (int w = 0; w < kCodes; ++w) {
      low[x][w] = static_cast<int64_t>(matrix[x][w] / static_cast<double>(unit)) & mask;
    }
  }
  std::vector<GridTerm> terms;
  for (int twos = 0; twos < bits; ++twos) {
    for (int x = 0; x < kCodes; ++x) {
      const auto row = low[x];
      const auto pivot =
          std::ranges::find_if(row, [twos](int value) { return (value >> twos) & 1; });
      if (pivot == row.end()) continue;
      if (std::ssize(terms) == max_terms) return std::nullopt;
      const int modulus = 1 << (bits - twos);
      int inverse = 1;
      while (inverse * (*pivot >> twos) % modulus != 1) inverse += 2;
      Reals x_side{};
      Reals w_side{};
      for (int i = 0; i < kCodes; ++i) {
        const int multiple = (low[i][pivot - row.begin()] >> twos) * inverse % modulus;
        for (int w = 0; w < kCodes; ++w) low[i][w] = (low[i][w] - multiple * row[w]) & mask;
        x_side[i] = multiple;
        w_side[i] = row[i] >> twos;
      }
      terms.push_back(grid_term(unit << twos, modulus, x_side, w_side));
    }
  }
  return terms;
}

// The x side that fits best beside a given w side, by least squares; and the converse.
Reals best_x(const Matrix& matrix, const Reals& w) {
  const double norm = dot(w, w);
  Reals x{};
  for (int i = 0; i < kCodes && norm > 0; ++i) x[i] = dot(matrix[i], w) / norm;
  return x;
}

Reals best_w(const Matrix& matrix, const Reals& x) {
  const double norm = dot(x, x);
  Reals w{};
  for (int i = 0; i < kCodes && norm > 0; ++i) add_scaled(w, x[i] / norm, matrix[i]);
  return w;
}

// Moves each entry to the point of its grid within int8 that is nearest to the target.
void snap(GridSide& side, const Reals& target) {
  for (int i = 0; i < kCodes; ++i) {
    double& value = side.values[i];
    value += side.grid * std::clamp(std::round((target[i] - value) / side.grid),
                                    std::ceil((INT8_MIN - value) / side.grid),
                                    std::floor((INT8_MAX - value) / side.grid));
  }
}

void centre(Matrix& matrix) {
  Reals mean{};
  for (const Reals& row : matrix) add_scaled(mean, 1.0 / kCodes, row);
  for (Reals& row : matrix) {
    add_scaled(row, -1, mean);
    row = centred(row);
  }
}

// The sum of the 16th powers of line + scale * direction: a smooth stand-in for its extreme.
double peak(const Reals& line, double scale, const Reals& direction) {
  Reals powers;
  for (int i = 0; i < kCodes; ++i) {
    double value = line[i] + scale * direction[i];
    value *= value;
    value *= value;
    powers[i] = value * value;
  }
  return dot(powers, powers);
}

// Changes `value`, whose product with `direction` was taken from the line, by whole grids for as
// long as that lowers the line's peak.
void slide(Reals& line, double& height, const Reals& direction, double& value, double grid) {
  for (const double change : {grid, -grid}) {
    const double before = value;
    while (in_int8(value + change)) {
      const double lower = peak(line, -change, direction);
      if (!(lower < height)) break;
      add_scaled(line, -change, direction);
      value += change;
      height = lower;
    }
    if (value != before) return;
  }
}

}  // namespace

Fit::Fit(Matrix matrix, int64_t step, std::vector<GridTerm> required)
    : rest_(std::move(matrix)), step_(step), required_(std::move(required)) {
  centre(rest_);
}

std::optional<Fit> Fit::with_step(const Matrix& matrix, int64_t unit, int bits, int max_terms) {
  const auto fits = [](const GridTerm& term) {
    return std::ranges::all_of(term.x.values, in_int8) &&
           std::ranges::all_of(term.w.values, in_int8);
  };
  auto required = congruent_terms(matrix, unit, bits, max_terms);
  if (!required || !std::ranges::all_of(*required, fits)) return std::nullopt;
  return Fit(matrix, unit << bits, std::move(*required));
}

std::vector<Term> Fit::terms() const {
  std::vector<Term> result;
  for (const GridTerm& term : terms_) {
    Term& bytes = result.emplace_back();
    for (int i = 0; i < kCodes; ++i) {
      bytes.x[i] = static_cast<int8_t>(term.x.values[i]);
      bytes.w[i] = static_cast<int8_t>(term.w.values[i]);
    }
  }
  return result;
}

double Fit::spread() const {
  Reals low = rest_[0];
  Reals high = rest_[0];
  for (const Reals& row : rest_) {
    for (int w = 0; w < kCodes; ++w) {
      low[w] = std::min(low[w], row[w]);
      high[w] = std::max(high[w], row[w]);
    }
  }
  return (std::ranges::max(high) - std::ranges::min(low)) / static_cast<double>(step_);
}

bool Fit::grow(int count) {
  if (count < std::ssize(required_)) return false;
  while (terms_.size() < required_.size()) add(required_[terms_.size()]);
  while (std::ssize(terms_) < count) add(grid_term(step_, 1, {}, {}));
  return true;
}

// Turns the term towards the leading singular vectors of what is left, as far as its grids allow.
void Fit::add(GridTerm term) {
  constexpr int kPowerSteps = 8;
  constexpr int kRoundings = 2;
  Reals w = *std::ranges::max_element(rest_, {}, [](const Reals& row) { return dot(row, row); });
  Reals x{};
  for (int i = 0; i < kPowerSteps; ++i) {
    x = best_x(rest_, w);
    w = best_w(rest_, x);
  }
  const auto range = [](const Reals& values) {
    return std::ranges::max(values) - std::ranges::min(values);
  };
  Reals balanced{};
  if (range(x) > 0)
    add_scaled(balanced, std::sqrt(range(w) / range(x) * term.x.grid / term.w.grid), x);
  for (int i = 0; i < kRoundings; ++i) {
    snap(term.x, i == 0 ? balanced : best_x(rest_, centred(term.w.values)));
    snap(term.w, best_w(rest_, centred(term.x.values)));
  }
  for (int i = 0; i < kCodes; ++i) add_scaled(rest_[i], -term.x.values[i], term.w.values);
  centre(rest_);
  terms_.push_back(term);
}

void Fit::flatten() {
  Reals offset_direction;
  offset_direction.fill(static_cast<double>(step_));
  for (int side = 0; side < 2; ++side) {
    for (int i = 0; i < kCodes; ++i) {
      double height = peak(rest_[i], 0, offset_direction);
      double offset = 0;
      slide(rest_[i], height, offset_direction, offset, 2);
      for (GridTerm& term : terms_) {
        slide(rest_[i], height, term.w.values, term.x.values[i], term.x.grid);
      }
    }
    rest_ = transposed(rest_);
    for (GridTerm& term : terms_) std::swap(term.x, term.w);
  }
}

}  // namespace approx::factor
