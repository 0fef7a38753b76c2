// Picks the plan of a GEMM and caches it, since ranking takes longer than a small GEMM does.
#pragma once

#include "plan/plan.h"

namespace approx {

struct Choice {
  Plan plan;
  int candidates = 0;  // how many plans it was chosen from
};

Choice choose(const Shape& shape, const Spec& spec, const Device& device, Kernel kernel);

}  // namespace approx
