// Takes a product through its kernels: plan, encode, multiply, mark non-finite outputs.
#pragma once

#include "ops/backend.h"
#include "ops/contraction.h"
#include "plan/choice.h"

namespace approx {

// Refuses a contraction whose counts could overflow, or whose one output cannot be computed.
void check_sizes(const Contraction& contraction);

// A product that needs too much scratch memory, or indices beyond 32 bits, runs in slices.
// `input` names the device. No size of the product is zero.
void run(const Contraction& product, Kernel kernel, const Tensor& input);

// A fused layer's weights as the factored kernel reads them, for a tile of so many columns.
struct ExpandedWeights {
  const void* terms = nullptr;
  int tile = 0;
};

// The same with a tail, which stands in for the output's data. Its channels are last.
void run_fused(Contraction product, const Tail& tail, ExpandedWeights weights, Kernel kernel,
               const Tensor& input);

// Bytes of shape [tile, ...], or none if the fastest plan would not read them.
Tensor expand_weights(const Contraction& product, Kernel kernel, const Tensor& input);

// How this thread's latest product ran.
Choice last_choice();

}  // namespace approx
