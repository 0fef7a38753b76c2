// The host wrappers of the kernels that multiply() puts together.
#pragma once

#include "core/plan_cuda.h"
#include "cuda/stage.h"

namespace approx::cuda {

struct SumsRequest {
  RowSums* out;            // null when this side needs none
  const int32_t* offsets;  // by code; may be null
};

void row_sums(const Problem& problem, SumsRequest rows, SumsRequest columns);

// `table` is TableData::products[kX], a plane in the same form if the plan shares it, or null for
// exact floats.
void reduce(const Stage& stage, const void* table, const Plan& plan, const Device& device);

void direct(const Problem& problem, const Multiplier& multiplier, bool has_int64_sums);

// `table` is indexed [column's code][row's code]: a plane, or a residual if the plan has one.
void panel(const Stage& stage, const void* table, const Plan& plan, const Device& device);

// The steps [first, first + count) of K, for one side of some factors.
struct Terms {
  const uint32_t* words;  // FactorData::terms of that side
  Passes passes;
  int first, count;
};

// Writes the terms of the columns' codes in the order in which factored() reads them.
void expand(const Problem& problem, const Terms& terms, int tile, void* expanded);

void factored(const Stage& stage, const Terms& terms, const void* expanded, const Plan& plan);

// Takes sums that were added up in `partial` through the problem's own epilogue.
void finish(const Problem& problem, const Epilogue& partial);

}  // namespace approx::cuda
