// What an accumulator comes to for a given multiplier and depth.
#pragma once

#include <string>

#include "core/accumulator.h"
#include "multiplier/spec.h"

namespace approx {

// An accumulator crosses the operator boundary as the numbers of its fields, up to compiled_number.
// The empty text is the exact sum.
const AccumulatorSpec& accumulator_from_text(const std::string& text);

// Adds the sign, and throws if the multiplier's products do not suit the adder.
AccumulatorSpec accumulator_for(AccumulatorSpec accumulator, const Spec& spec);

// At most one of the two is set: the accumulator needs the ordered kernel, or it narrows the exact
// sum of any other kernel.
struct Summation {
  Accumulator ordered;
  Narrowing narrowing;
};

Summation simplest_summation(const Accumulator& accumulator, const Spec& spec, int64_t depth,
                             bool has_zero_points);

// A bound on the magnitude of a finite sum of `depth` integer products.
double largest_sum(const AccumulatorSpec& accumulator, const Spec& spec, int64_t depth);

// Whether the ordered kernel may meet a value beyond 32 bits, the zero-point terms included.
bool needs_int64_sums(const AccumulatorSpec& accumulator, const Spec& spec, int64_t depth,
                      bool has_zero_points);

}  // namespace approx
