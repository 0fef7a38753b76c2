// The host wrappers of the kernels that multiply() puts together.
#pragma once

#include "core/device.h"
#include "cuda/settings.h"
#include "cuda/stage.h"

namespace approx {
struct Tail;
}

namespace approx::cuda {

struct SumsRequest {
  RowSums* out;            // null when this side needs none
  const int32_t* offsets;  // by code; may be null
};

void row_sums(const Problem& problem, SumsRequest rows, SumsRequest columns);

struct CodeSumsRequest {
  RowSums* out;                      // null when this side needs none
  const int64_t* offsets = nullptr;  // by the low `bits` of a code; may be null
  int bits = 16;
};

// The same for 16-bit codes. Returns the problem with its epilogue pointing at the sums.
Problem with_code_sums(const Problem& problem, CodeSumsRequest rows, CodeSumsRequest columns);

// For every multiplier.
void reduce(const Stage& stage, const Multiplier& multiplier, const ReduceSettings& settings);

// For one of TableData::planes[kX], which it copies to shared memory.
void reduce_plane(const Stage& stage, const uint16_t* plane, const ReduceSettings& settings,
                  const Device& device);

// For a multiplier whose Spec is_function(). With `only_if`, nothing runs while that is 0.
void tiled(const Stage& stage, const Multiplier& multiplier, const TiledSettings& settings,
           const int* only_if = nullptr);
void direct(const Stage& stage, const Multiplier& multiplier);

// For every multiplier, through the problem's accumulator.
void ordered(const Problem& problem, const Multiplier& multiplier, const OrderedSettings& settings);

// For an 8-bit table. It sums the codes for zero points by itself.
void direct_table(const Problem& problem, const TableData& table, bool has_int64_sums);

// For one of at most four terms, and a plan that merges_groups.
void depthwise(const Problem& problem, const Multiplier& multiplier, const Tail& tail,
               const Device& device);

// `table` is indexed [column's code][row's code]: a plane of 16-bit entries, or an 8-bit residual.
void panel(const Stage& stage, const uint16_t* table, const PanelSettings& settings,
           const Device& device);
void panel(const Stage& stage, const uint8_t* table, const PanelSettings& settings,
           const Device& device);

// The steps [first, first + count) of K, for one side of some factors.
struct Terms {
  const uint32_t* words;  // FactorData::terms of that side
  Passes passes;
  int first, count;
};

// Writes the terms of the columns' codes in the order in which factored() reads them.
void expand(const Problem& problem, const Terms& terms, int tile_columns, void* expanded);

void factored(const Stage& stage, const Terms& terms, const void* expanded,
              const FactoredSettings& settings, const Tail* tail);

// Takes sums that were added up in `partial` through the problem's own epilogue.
void finish(const Problem& problem, const Epilogue& partial);

}  // namespace approx::cuda
