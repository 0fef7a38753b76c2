// What the exact and the residual factoriser both need to know of a table.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "factor/lattice.h"

namespace approx::factor {

// The table less the sum of the terms.
Matrix remainder(const Products& products, const std::vector<Term>& terms);

// Subtracts row 0 if x sides may shift, and column 0 if w sides may: offsets can take those.
Matrix without_offsets(Matrix matrix, Shifts shifts);

// x * w in int8. Unsigned codes are moved down by 128, which offsets must make up for.
Term exact_product(OperandSigns signs);

// Factors with these offsets, or nothing when no constant moved between them lets both fit int32.
// An offset that is constant becomes zero if it can, x_offset first.
std::optional<Factors> with_offsets(std::vector<Term> terms, const Reals& by_x, const Reals& by_w);

// The product that the factors give, summed in int64.
int64_t evaluate(const Factors& factors, int x, int w);

}  // namespace approx::factor
