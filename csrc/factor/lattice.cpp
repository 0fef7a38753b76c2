#include "factor/lattice.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <utility>

namespace approx::factor {
namespace {

constexpr double kLovasz = 0.9;

// LLL that also takes dependent vectors: such a vector fails Lovasz's condition at every place, so
// it sinks and shrinks until it is zero. Each step on a w side is undone on an x side.
class Basis {
 public:
  explicit Basis(int work_limit) : work_left_(work_limit) {}

  bool insert(const RealTerm& term) {
    size_t k = terms_.size();
    terms_.push_back(term);
    orthogonal_.resize(terms_.size());
    norms_.resize(terms_.size());
    while (k < terms_.size()) {
      work_left_ -= 3 * static_cast<int>(k + 1);
      if (work_left_ < 0) return false;
      shorten(k);
      if (std::ranges::all_of(terms_[k].w, [](double value) { return value == 0; })) {
        terms_.erase(terms_.begin() + static_cast<std::ptrdiff_t>(k));
        continue;
      }
      const double last = orthogonalise(k);
      if (k > 0 && norms_[k] < (kLovasz - last * last) * norms_[k - 1]) {
        std::swap(terms_[k], terms_[k - 1]);
        --k;
      } else {
        ++k;
      }
    }
    return true;
  }

  std::vector<RealTerm>& terms() { return terms_; }

 private:
  void shorten(size_t k) {
    for (size_t j = k; j-- > 0;) {
      const double steps = std::round(dot(terms_[k].w, orthogonal_[j]) / norms_[j]);
      if (steps == 0) continue;
      add_scaled(terms_[k].w, -steps, terms_[j].w);
      add_scaled(terms_[j].x, steps, terms_[k].x);
    }
  }

  // Returns the coefficient of vector k along orthogonal vector k - 1.
  double orthogonalise(size_t k) {
    Reals& rest = orthogonal_[k] = terms_[k].w;
    double along = 0;
    for (size_t j = 0; j < k; ++j) {
      along = dot(rest, orthogonal_[j]) / norms_[j];
      add_scaled(rest, -along, orthogonal_[j]);
    }
    norms_[k] = dot(rest, rest);
    return along;
  }

  std::vector<RealTerm> terms_;
  Matrix orthogonal_;
  std::vector<double> norms_;
  int work_left_;
};

}  // namespace

double dot(const Reals& a, const Reals& b) {
  // Separate sums, because the compiler may not reorder a single one into vector lanes.
  constexpr int kLanes = 8;
  std::array<double, kLanes> sums{};
  for (int i = 0; i < kCodes; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void add_scaled(Reals& to, double scale, const Reals& from) {
  for (int i = 0; i < kCodes; ++i) to[i] += scale * from[i];
}

Reals centred(Reals values) {
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / kCodes;
  for (double& value : values) value -= mean;
  return values;
}

Matrix transposed(const Matrix& matrix) {
  Matrix result(kCodes);
  for (int x = 0; x < kCodes; ++x) {
    for (int w = 0; w < kCodes; ++w) result[w][x] = matrix[x][w];
  }
  return result;
}

void transpose(std::vector<RealTerm>& terms) {
  for (RealTerm& term : terms) std::swap(term.x, term.w);
}

std::optional<std::vector<RealTerm>> row_basis(const Matrix& matrix, int max_rank, int work_limit) {
  Basis basis(work_limit);
  for (int x = 0; x < kCodes; ++x) {
    RealTerm row{.w = matrix[x]};
    row.x[x] = 1;
    if (!basis.insert(row) || std::ssize(basis.terms()) > max_rank) return std::nullopt;
  }
  return std::move(basis.terms());
}

bool reduce_basis(std::vector<RealTerm>& terms) {
  Basis basis(kWorkLimit);
  for (const RealTerm& term : terms) {
    if (!basis.insert(term)) return false;
  }
  terms = std::move(basis.terms());
  return true;
}

}  // namespace approx::factor
