// Trades between integer terms until every one of them fits int8.
#pragma once

#include <optional>
#include <vector>

#include "factor/lattice.h"

namespace approx::factor {

// At most max_terms int8 terms with the same sum as `start`, apart from the allowed shifts. The
// search adds a term whenever `moves` tries have not made the present ones fit.
std::optional<std::vector<Term>> narrow_terms(const std::vector<RealTerm>& start, Shifts shifts,
                                              int max_terms, int moves);

}  // namespace approx::factor
