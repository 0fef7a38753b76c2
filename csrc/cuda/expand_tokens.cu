// Quantises a tile of attention's queries, keys or values, and expands it in the order in which
// the tensor cores will read it. A word holds four terms of one code.
#include "cuda/attention.cuh"
#include "cuda/launch.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = kAttentionThreads, kLanes = 8;  // that share a token

enum class Role : uint8_t { Queries, Keys, Values };

struct Shared {
  // The odd pitch in words spreads the tokens over the banks.
  uint32_t codes[kTokens][AttentionProblem::kMostFeatures / 4 + 1];
  uint32_t terms[kCodes];
  int32_t offsets[kCodes];

  __device__ uint32_t code(int token, int feature) const {
    return reinterpret_cast<const uint8_t*>(codes[token])[feature];
  }
};

__device__ __forceinline__ void load_features(const Tokens& tokens, int64_t at,
                                              float (&values)[8]) {
  visit_float(tokens.dtype, [&]<class Value>(Value) {
    if constexpr (sizeof(Value) < 8) {
      const auto loaded = Vector<Value, 8>::load(static_cast<const Value*>(tokens.data) + at);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = static_cast<float>(loaded[i]);
      if (tokens.gain == 1) return;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = static_cast<float>(Value(values[i] * tokens.gain));
    }
  });
}

__device__ QuantParams fit_token(const Tokens& tokens, int64_t start) {
  Range range{0, 0};
  for (int f = threadIdx.x % kLanes * 8; f < tokens.features; f += 8 * kLanes) {
    float values[8];
    load_features(tokens, start + f, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) range = {fminf(range.lo, values[i]), fmaxf(range.hi, values[i])};
  }
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    range = {fminf(range.lo, __shfl_xor_sync(kAllLanes, range.lo, distance)),
             fmaxf(range.hi, __shfl_xor_sync(kAllLanes, range.hi, distance))};
  }
  return QuantParams::fit(range, tokens.format, tokens.is_asymmetric);
}

// Tokens past the end repeat the last one.
__device__ void quantise_tile(const Tokens& tokens, Role role, int64_t head_start, int first,
                              bool has_offsets, Shared& shared, TileHeader& header) {
  for (int token = threadIdx.x / kLanes; token < kTokens; token += kThreads / kLanes) {
    const int64_t start = head_start + min(first + token, tokens.count - 1) * tokens.strides.token;
    const QuantParams params =
        tokens.scales.data ? tokens.scales.at(0, 0) : fit_token(tokens, start);
    const Quantiser quantiser(params, tokens.format);
    float zeros = 0;  // NaN if a value is not finite
    int code_sum = 0, offset = 0;
    for (int f = threadIdx.x % kLanes * 8; f < tokens.features; f += 8 * kLanes) {
      float values[8];
      load_features(tokens, start + f, values);
      Vector<uint8_t, 8> codes;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int code = quantiser.code(values[i]);
        zeros = fmaf(values[i], 0, zeros);
        code_sum += code;
        codes[i] = static_cast<uint8_t>(code);
      }
      if (has_offsets && role != Role::Values) {
#pragma unroll
        for (int i = 0; i < 8; ++i) offset += shared.offsets[codes[i]];
      }
      const auto words = bit_cast<uint2>(codes);
      shared.codes[token][f / 4] = words.x;
      shared.codes[token][f / 4 + 1] = words.y;
    }
    zeros = warp_sum(zeros, kLanes);
    code_sum = warp_sum(code_sum, kLanes);
    offset = warp_sum(offset, kLanes);
    if (threadIdx.x % kLanes != 0) continue;
    if (role == Role::Values) {
      header.value_factors[token] = zeros != 0 ? INFINITY : tokens.scales.data ? 1 : params.scale;
      header.value_zero_points[token] = params.zero_point;
    } else {
      header.scales[token] = params.scale + zeros;
      header.table_offsets[token] = offset;
      header.zero_points[token] = params.zero_point;
      header.code_sums[token] =
          code_sum - (role == Role::Queries ? tokens.features * params.zero_point : 0);
    }
  }
}

// [k-step][thread]: a thread's fragment, which is two features of two queries.
__device__ void write_queries(const Shared& shared, int features, int steps, uint4* out) {
  const int token = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    const int f = 8 * step + threadIdx.x % 4;
    const auto word = [&](int row, int feature) { return shared.terms[shared.code(row, feature)]; };
    out[step * kThreads + threadIdx.x] =
        f < features
            ? uint4{word(token, f), word(token + 8, f), word(token, f + 4), word(token + 8, f + 4)}
            : uint4{};
  }
}

// [four features][key]
__device__ void write_keys(const Shared& shared, int features, int steps, uint4* out) {
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    const int unit = 2 * step + threadIdx.x / kTokens;
    const uint32_t codes = shared.codes[threadIdx.x % kTokens][min(unit, features / 4 - 1)];
    const auto word = [&](int i) { return shared.terms[codes >> 8 * i & 255]; };
    out[step * kThreads + threadIdx.x] =
        4 * unit < features ? uint4{word(0), word(1), word(2), word(3)} : uint4{};
  }
}

// [four keys][feature]. The keys of a unit are every other one of eight, because that is how a
// thread's accumulators hold their scores.
__device__ void write_values(const Shared& shared, int first, int features, int columns, int keys,
                             uint4* out) {
  const int feature = first + (threadIdx.x & (columns - 1));
#pragma unroll 4
  for (int unit = threadIdx.x / columns; unit < kTokens / 4; unit += kThreads / columns) {
    const auto word = [&](int i) {
      const int key = unit / 2 * 8 + 2 * i + unit % 2;
      return key < keys && feature < features ? shared.terms[shared.code(key, feature)] : 0;
    };
    out[unit * columns + feature - first] = {word(0), word(1), word(2), word(3)};
  }
}

// The blocks of a group take its tiles of keys, then of values, then of queries.
__global__ __launch_bounds__(kThreads) void expand_tokens_kernel(
    const __grid_constant__ AttentionProblem p, const __grid_constant__ AttentionGrid grid) {
  __shared__ Shared shared;
  const AttentionLayout& layout = grid.layout;
  const int per_group = 2 * layout.key_tiles + grid.heads_per_group * layout.query_tiles;
  const int group = blockIdx.x / per_group, item = blockIdx.x % per_group;
  const int query = item - 2 * layout.key_tiles;
  const Role role = query >= 0                ? Role::Queries
                    : item < layout.key_tiles ? Role::Keys
                                              : Role::Values;
  const int tile = query >= 0 ? query % layout.query_tiles : item % layout.key_tiles;
  const int member = query >= 0 ? query / layout.query_tiles : 0;

  const Tokens& tokens = role == Role::Queries ? p.q : role == Role::Keys ? p.k : p.v;
  const int batch = (grid.first_group + group) / p.k.heads,
            own = (grid.first_group + group) % p.k.heads;
  const int head = query >= 0 ? own * grid.heads_per_group + member : own;
  const FactorData& factors = *(role == Role::Values ? grid.pv : grid.qk);
  const FactorSpec& spec = (role == Role::Values ? p.pv : p.qk).spec.table.factors;
  const int operand = role == Role::Queries ? kX : kW;
  const bool has_offsets = operand == kX ? spec.has_x_offset : spec.has_w_offset;
  char* start = query >= 0 ? grid.query_tile(group * grid.heads_per_group + member, tile)
                           : grid.key_tile(group, tile);
  auto& header = *reinterpret_cast<TileHeader*>(start);
  const auto stage = [&](int index) {
    return reinterpret_cast<uint4*>(start + sizeof header + index * AttentionLayout::kStageBytes);
  };
  const auto terms_of = [&](int pass) {
    return __ldg(reinterpret_cast<const uint32_t*>(factors.terms[operand][pass]) + threadIdx.x);
  };

  uint32_t terms = terms_of(0);
  if (has_offsets) shared.offsets[threadIdx.x] = factors.offsets[operand][threadIdx.x];
  __syncthreads();
  quantise_tile(tokens, role, tokens.strides.at(batch, head, 0), tile * kTokens, has_offsets,
                shared, header);

  const int count = min(kTokens, tokens.count - tile * kTokens);
  const int passes = role == Role::Values ? layout.pv_passes : layout.qk_passes;
  for (int pass = 0; pass < passes; ++pass) {
    if (pass > 0) __syncthreads();
    shared.terms[threadIdx.x] = terms;
    terms = terms_of(min(pass + 1, passes - 1));
    __syncthreads();
    if (role != Role::Values) {
      const int steps = 4 * layout.feature_stages;
      uint4* out = stage(pass * layout.feature_stages);
      query >= 0 ? write_queries(shared, tokens.features, steps, out)
                 : write_keys(shared, tokens.features, steps, out);
      continue;
    }
    for (int i = 0; i < layout.column_tiles; ++i) {
      write_values(shared, i * layout.columns, tokens.features, layout.columns, count,
                   stage(layout.qk_stages() + i * layout.pv_stages() + pass * layout.columns / 32));
    }
  }

  if (role != Role::Values) return;
  int32_t sum = 0;
  if (has_offsets && threadIdx.x < tokens.features) {
    sum = count * moved_offset(p, grid);
    for (int key = 0; key < count; ++key) sum += shared.offsets[shared.code(key, threadIdx.x)];
  }
  header.value_offsets[threadIdx.x] = sum;
}

}  // namespace

void expand_tokens(const AttentionProblem& p, const AttentionGrid& grid) {
  const AttentionLayout& layout = grid.layout;
  const unsigned blocks =
      grid.groups * (2 * layout.key_tiles + grid.heads_per_group * layout.query_tiles);
  launch({"expand tokens kernel", blocks, kThreads}, expand_tokens_kernel, p, grid);
}

}  // namespace approx::cuda
