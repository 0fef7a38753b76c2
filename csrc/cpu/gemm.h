// A problem as the four kernels take it.
#pragma once

#include "cpu/operand.h"
#include "cpu/routines.h"

namespace approx::cpu {

struct Gemm {
  int groups;
  Operand rows, columns;
  const Epilogue& epilogue;
  const Multiplier& multiplier;
  const Routines& routines;
  bool has_int64_sums;  // a sum may pass 32 bits
  int threads;

  int64_t depth() const { return rows.depth(); }
};

// The rows are the activations.
void reduce(const Gemm& gemm);

// The rows are the weights.
void direct(const Gemm& gemm);

// Either operand may be the rows.
void panel(Gemm gemm);
void factored(Gemm gemm);

}  // namespace approx::cpu
