// Which multipliers the dense kernel runs, and as how many terms. Plain C++, for the planner too.
#pragma once

#include <vector>

#include "core/shape.h"
#include "cuda/settings.h"

namespace approx::cuda {

// The sums of a run's terms count 2^shift times. A multiplier without terms has no run.
inline std::vector<LimbSpec::Run> dense_runs(const Spec& spec) {
  if (spec.family == Family::Table) {
    if (spec.table.factors.terms < 1) return {};
    return {{0, spec.table.factors.terms}};
  }
  if (!spec.is_float()) return {spec.limbs.runs, spec.limbs.runs + spec.limbs.run_count()};

  // A float's terms must be exact in bfloat16. There is one for each significand of the weight.
  constexpr int kExactBits = 7, kMostBits = 5;
  const int bits = spec.floats.mantissa_bits;
  if (spec.family == Family::MantissaProduct && bits <= kExactBits) return {{0, 1}};
  const bool is_exact = spec.family == Family::MantissaTable ||
                        (spec.family == Family::MantissaSum &&
                         spec.floats.offset % (1 << (kMantissaBits - kExactBits)) == 0);
  if (is_exact && bits <= kMostBits) return {{0, 1 << bits}};
  return {};
}

inline int64_t dense_steps_per_term(const Shape& shape, const Spec& spec) {
  return ceil_div(shape.taps * ceil_div(shape.channels, dense_unit(spec)), kDenseStepBytes / 16);
}

inline int dense_sum_bytes(const Shape& shape, const Spec& spec) {
  return !spec.is_float() && (shape.has_int64_sums || spec.is_function()) ? 8 : 4;
}

}  // namespace approx::cuda
