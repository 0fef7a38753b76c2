// Finds as many integer terms as a matrix has rank, without regard to their width.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "factor/factorise.h"

namespace approx::factor {

// Integers are held in doubles here: they are exact far beyond int32 and cannot overflow.
using Reals = std::array<double, kCodes>;
using Matrix = std::vector<Reals>;

struct RealTerm {
  Reals x{}, w{};
};

// The sides of a term that may be shifted by a constant. A shift of one side changes the sum by a
// function of the other operand, so it needs that operand's offset.
struct Shifts {
  bool x = false, w = false;
};

double dot(const Reals& a, const Reals& b);

// to += scale * from
void add_scaled(Reals& to, double scale, const Reals& from);

Reals centred(Reals values);

Matrix transposed(const Matrix& matrix);

// Exchanges the two sides of every term.
void transpose(std::vector<RealTerm>& terms);

// In operations on whole vectors: about 50 ms.
constexpr int kWorkLimit = 600'000;

// Integer terms that sum to the matrix, whose w sides are a reduced basis of the lattice that its
// rows generate. Nothing when the rank is above max_rank, or the work above its limit.
std::optional<std::vector<RealTerm>> row_basis(const Matrix& matrix, int max_rank,
                                               int work_limit = kWorkLimit);

// Makes the w sides short and nearly orthogonal (LLL) and drops those that depend on the others.
// The sum stays the same. False when the terms do not settle within a fixed amount of work.
bool reduce_basis(std::vector<RealTerm>& terms);

}  // namespace approx::factor
