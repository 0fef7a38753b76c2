// What the two kernels of fused attention share.
#pragma once

#include "cuda/attention.h"
#include "cuda/vector.cuh"

namespace approx::cuda {

constexpr int kAttentionThreads = 256, kTokens = AttentionLayout::kTile;

// Of a tile of queries, only the first four arrays are used.
struct alignas(16) TileHeader {
  float scales[kTokens];  // NaN for a token that is not finite
  int32_t table_offsets[kTokens], zero_points[kTokens], code_sums[kTokens];
  float value_factors[kTokens];  // of the probabilities; Inf for a value that is not finite
  int32_t value_zero_points[kTokens];
  int32_t value_offsets[AttentionProblem::kMostFeatures];  // summed over the tile, by feature
};
static_assert(sizeof(TileHeader) == AttentionLayout::kHeaderBytes);

struct AttentionGrid {
  AttentionLayout layout;
  int first_group, groups, heads_per_group;
  const FactorData *qk, *pv;
  char *keys, *queries;  // [group][tile] and [group][head][tile]

  __device__ char* key_tile(int group, int tile) const {
    return keys + (int64_t{group} * layout.key_tiles + tile) * layout.key_bytes();
  }
  __device__ char* query_tile(int head, int tile) const {
    return queries + (int64_t{head} * layout.query_tiles + tile) * layout.query_bytes();
  }
};

// The x offset of a code of 0, which moves to the values' side if that has offsets. A key then
// adds nothing on the probabilities' side unless it has weight, and padding keys add nothing at
// all.
__device__ inline int32_t moved_offset(const AttentionProblem& p, const AttentionGrid& grid) {
  return p.pv.spec.table.factors.has_w_offset ? grid.pv->offsets[kX][0] : 0;
}

// Quantises the queries, keys and values, and expands them into their terms.
void expand_tokens(const AttentionProblem& problem, const AttentionGrid& grid);

}  // namespace approx::cuda
