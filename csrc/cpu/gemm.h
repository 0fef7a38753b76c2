// A problem as the kernels take it.
#pragma once

#include <utility>

#include "cpu/operand.h"
#include "cpu/routines.h"
#include "cpu/settings.h"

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

  Gemm swapped(bool swap = true) const {
    Gemm copy = *this;
    if (swap) std::swap(copy.rows, copy.columns);
    return copy;
  }
};

// The rows are the activations.
void reduce(const Gemm& gemm, const ReduceSettings& settings);

// The rows are the weights.
void direct(const Gemm& gemm);

// Either operand may be the rows.
void tiled(const Gemm& gemm, const TiledSettings& settings);
void panel(Gemm gemm);
void factored(Gemm gemm);
void ordered(const Gemm& gemm, const Problem& problem, const OrderedSettings& settings);

}  // namespace approx::cpu
