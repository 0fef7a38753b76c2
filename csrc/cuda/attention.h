// Fused attention on the factored path: its problem, and the layout of its expanded operands.
#pragma once

#include "core/device.h"
#include "multiplier/multiplier.h"

namespace approx::cuda {

// A tensor [batch][head][token][feature], in elements. Features are adjacent.
struct HeadStrides {
  int64_t batch = 0, head = 0, token = 0;

  AL_HOST_DEVICE int64_t at(int64_t b, int64_t h, int64_t t) const {
    return b * batch + h * head + t * token;
  }
};

// Queries, keys or values. Every token's features are whole, aligned vectors of 8.
struct Tokens {
  const void* data;
  Dtype dtype;
  HeadStrides strides;
  int heads, count, features;
  CodeFormat format;
  bool is_asymmetric;
  Scales scales;  // one, or none to fit a scale to each token
  float gain;     // The values are multiplied by this, and rounded to their dtype again.
};

// Booleans where true means "attend", or floats that are added to the scores.
struct AttentionMask {
  const void* data = nullptr;
  bool is_float = false;
  HeadStrides strides{};  // whose token is the query
  int64_t key_stride = 0;
};

struct AttentionProblem {
  static constexpr int kMostFeatures = 256, kMostTerms = 32, kMostKeys = 1 << 18;

  int batch;
  Tokens q, k, v;
  AttentionMask mask;
  bool is_causal;
  CodeFormat p_format;   // whose zero point is 0
  const float* p_scale;  // null to fit a scale to each row
  // Tables with factors. If those of `pv` have a w offset, its products with a code of 0 are 0.
  Multiplier qk, pv;
  void* out;
  Dtype out_dtype;
  HeadStrides out_strides;
};

// Tokens are expanded a tile at a time, into a header and then stages of the tensor cores' ring:
//   queries           header, [pass][32 features] stages
//   keys and values   header, the keys as the queries, then the values as [columns][pass][keys]
struct AttentionLayout {
  static constexpr int kTile = 128, kHeaderBytes = 4096, kStageBytes = 16384;

  int query_tiles, key_tiles;
  int feature_stages, qk_passes, pv_passes;
  int columns, column_tiles;  // of the values' features

  explicit AttentionLayout(const AttentionProblem& p)
      : query_tiles(ceil_div(p.q.count, kTile)),
        key_tiles(ceil_div(p.k.count, kTile)),
        feature_stages(ceil_div(p.q.features, 32)),
        qk_passes(ceil_div(greater(p.qk.spec.table.factors.terms, 1), 4)),
        pv_passes(ceil_div(greater(p.pv.spec.table.factors.terms, 1), 4)),
        columns(p.v.features <= 64 ? 64 : 128),
        column_tiles(ceil_div(p.v.features, columns)) {}

  AL_HOST_DEVICE int qk_stages() const { return qk_passes * feature_stages; }
  AL_HOST_DEVICE int pv_stages() const { return pv_passes * columns / 32; }
  AL_HOST_DEVICE int64_t query_bytes() const { return kHeaderBytes + qk_stages() * kStageBytes; }
  AL_HOST_DEVICE int64_t key_bytes() const {
    return query_bytes() + int64_t{column_tiles} * pv_stages() * kStageBytes;
  }

  // Of one head of keys and values, with the heads of queries that share it.
  int64_t group_bytes(const AttentionProblem& p) const {
    return key_tiles * key_bytes() + int64_t{p.q.heads / p.k.heads} * query_tiles * query_bytes();
  }
};

// Runs the groups [first, first + count) of the whole batch, with group_bytes() of scratch each.
void attend(const AttentionProblem& problem, int first, int count, const Device& device,
            void* scratch);

}  // namespace approx::cuda
