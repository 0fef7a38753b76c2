// The operands of the dense kernel: [group][slab][step][128 lines][128 bytes].
//
// The expanded K runs over the terms, and within a term over the codes, which are padded with zeros
// to whole steps. So one step of a slab is one bulk copy, already in the tensor cores' layout.
#pragma once

#include "cuda/stages.h"

namespace approx::cuda {

constexpr int kSlabBytes = kDenseLines * kDenseStepBytes;

// The 128-byte swizzle, which spreads each unit of 16 bytes of 8 lines over all banks.
__device__ __forceinline__ int slab_offset(int line, int unit) {
  return line * kDenseStepBytes + (unit ^ line % 8) * 16;
}

// One launch's share of the expanded K.
struct DenseRound {
  void *rows, *columns;  // expanded
  void* partial;         // the sums of the rounds before; unused if there is only one
  int steps, shift;      // This round's sums count 2^shift times.
  bool is_first, is_last;
};

// Writes round.rows and round.columns, from the steps [first, first + round.steps) of the expanded
// K. `out_of_range` is set to 1 if a float's terms would not be exact.
void expand_dense(const Problem& problem, const Multiplier& multiplier, const DenseRound& round,
                  int64_t first, const Device& device, int* out_of_range);

template <class Sum>
void dense(const Stage& stage, const DenseRound& round, bool has_wgmma, const Device& device,
           const Tail* tail);

}  // namespace approx::cuda
