// Fused attention: two factored GEMMs around a softmax, with no scores in memory.
//
// A probability's code depends on its row's maximum and sum, and a circuit's product cannot be
// rescaled afterwards as flash attention's can. So a block walks its keys twice. The first walk
// finds those statistics. The second computes the scores again, quantises the probabilities, and
// looks their terms up straight into the fragments of the second GEMM. The last tile of the first
// walk is also the first of the second.
#include <cfloat>

#include "cuda/attention.cuh"
#include "cuda/launch.cuh"
#include "cuda/tail.cuh"
#include "cuda/tensor_cores.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = kAttentionThreads, kStageBytes = AttentionLayout::kStageBytes;
constexpr int kScores = kTokens / 2;  // of a thread: two queries, and every fourth pair of keys
constexpr int kNoWeight = kCodes;     // stands for the code of a probability of exactly 0
constexpr int kPartial = 1 << 15;     // marks a tile of keys that needs its mask

struct Shared {
  char slots[kSlots][kStageBytes];
  TileHeader headers[2];
  uint32_t terms[AttentionProblem::kMostTerms / 4][kCodes + 1];  // of the probabilities' codes
  int32_t offsets[kCodes + 1];
  uint16_t tiles[AttentionProblem::kMostKeys / kTokens];  // those that are not fully masked
  uint64_t barriers[kSlots];
};

__device__ __forceinline__ int row_of(int score) { return score / 2 % 2; }
__device__ __forceinline__ int key_of(int score) {
  return score / 4 * 8 + threadIdx.x % 4 * 2 + score % 2;
}

// Calls visit(score, entry) with the entry of each score's key. One load serves four scores.
template <class T, class Visitor>
__device__ __forceinline__ void by_key(const T* entries, const Visitor& visit) {
#pragma unroll
  for (int first = 0; first < kScores; first += 4) {
    const auto pair = Vector<T, 2>::load(entries + key_of(first));
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(first + i, pair[i % 2]);
  }
}

__device__ __forceinline__ float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ __forceinline__ float exponential(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504F));
  return power;
}

// Streams the stages of both walks through the ring: keys, then keys and values by turns.
template <class Cores>
class Ring {
 public:
  __device__ Ring(const AttentionGrid& grid, Shared& shared, int group, int tiles)
      : grid_(grid), shared_(shared), keys_(grid.key_tile(group, 0)), tiles_(tiles) {
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) fetch(slot);
  }

  __device__ __forceinline__ uint32_t await() {
    const uint32_t slot = next_ % kSlots;
    Cores::await(shared_address(shared_.barriers + slot), next_++ / kSlots % 2);
    return shared_address(shared_.slots[slot]);
  }

  // Refills the slot of the stage before the awaited one, which this warp has finished with.
  __device__ __forceinline__ void refill() {
    __syncthreads();
    fetch((next_ + kSlots - 2) % kSlots);
  }

 private:
  __device__ __forceinline__ void fetch(uint32_t slot) {
    const AttentionLayout& layout = grid_.layout;
    const bool is_second = visit_ >= tiles_ - 1;
    const char* source = nullptr;
    if (visit_ < 2 * tiles_ - 1) {
      const int tile = shared_.tiles[visit_ < tiles_ ? visit_ : visit_ - tiles_] % kPartial;
      const int stage =
          stage_ + (stage_ < layout.qk_stages() ? 0 : blockIdx.y * layout.pv_stages());
      source = keys_ + tile * layout.key_bytes() + (sizeof(TileHeader) + stage * kStageBytes);
    }
    Cores::template fetch<kStageBytes, kThreads>(shared_address(shared_.slots[slot]),
                                                 shared_address(shared_.barriers + slot), source);
    if (++stage_ == layout.qk_stages() + (is_second ? layout.pv_stages() : 0)) stage_ = 0, ++visit_;
  }

  const AttentionGrid& grid_;
  Shared& shared_;
  const char* keys_;
  int tiles_, visit_ = 0, stage_ = 0;
  uint32_t next_ = 0;
};

// One block: a tile of queries of one head, and kColumns features of the output.
template <class Cores, int kColumns>
class Attention {
 public:
  // Under a causal mask the last queries have the most keys, so they start first.
  __device__ Attention(const AttentionProblem& p, const AttentionGrid& grid, Shared& shared)
      : p_(p), grid_(grid), shared_(shared) {
    const int heads = grid.groups * grid.heads_per_group, own = blockIdx.x % heads;
    const int tile = grid.layout.query_tiles - 1 - blockIdx.x / heads;
    const int head = grid.first_group * grid.heads_per_group + own;
    group_ = own / grid.heads_per_group;
    batch_ = head / p.q.heads;
    head_ = head % p.q.heads;
    first_query_ = tile * kTokens;
    queries_ = reinterpret_cast<const TileHeader*>(grid.query_tile(own, tile));
  }

  __device__ __forceinline__ void run() {
    // A short row of keys is over in a few microseconds, so these latencies must overlap.
    for (int at = threadIdx.x * 128; at < grid_.layout.query_bytes(); at += kThreads * 128) {
      prefetch(reinterpret_cast<const char*>(queries_) + at);
    }
    Cores::start(shared_address(shared_.barriers));
    const int tiles = list_tiles();
    __syncthreads();
    Ring<Cores> ring(grid_, shared_, group_, tiles);
    const auto load_header = [&](int visit) {
      const int tile =
          tiles == 0
              ? 0
              : shared_.tiles[visit < tiles ? visit : min(visit - tiles, tiles - 1)] % kPartial;
      return __ldg(reinterpret_cast<const uint4*>(grid_.key_tile(group_, tile)) + threadIdx.x);
    };
    uint4 next_header = load_header(0);
#pragma unroll
    for (int step = 0; step < 4; ++step) next_queries_[step] = load_queries(0, step);
    fill_tables();

#pragma unroll 1
    for (int visit = 0; visit < 2 * tiles - 1; ++visit) {
      // The barriers of the first GEMM make the header visible.
      TileHeader& header = shared_.headers[visit % 2];
      reinterpret_cast<uint4*>(&header)[threadIdx.x] = next_header;
      next_header = load_header(visit + 1);
      float scores[kScores];
      find_scores(ring, header, scores);
      const int tile = shared_.tiles[visit < tiles ? visit : visit - tiles];
      if (tile >= kPartial) apply_masks((tile - kPartial) * kTokens, scores);
      if (visit < tiles) add_statistics(header, scores);
      if (visit == tiles - 1) fit_scales();
      if (visit >= tiles - 1) add_values(ring, header, scores);
    }
    store();
  }

 private:
  __device__ static int own_row(int r) {
    return threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * r;
  }

  __device__ void fill_tables() {
    const FactorData& factors = *grid_.pv;
    const bool keeps_zeros = p_.pv.spec.table.factors.has_w_offset;
    for (int pass = 0; pass < grid_.layout.pv_passes; ++pass) {
      const uint32_t terms =
          reinterpret_cast<const uint32_t*>(factors.terms[kX][pass])[threadIdx.x];
      shared_.terms[pass][threadIdx.x] = terms;
      if (threadIdx.x == 0) shared_.terms[pass][kNoWeight] = keeps_zeros ? terms : 0;
    }
    shared_.offsets[threadIdx.x] = factors.offsets[kX][threadIdx.x] - moved_offset(p_, grid_);
    if (threadIdx.x == 0) shared_.offsets[kNoWeight] = 0;
  }

  // What the mask adds to a score.
  __device__ __forceinline__ float mask_at(int64_t at) const {
    if (p_.mask.is_float) return __ldg(static_cast<const float*>(p_.mask.data) + at);
    return __ldg(static_cast<const uint8_t*>(p_.mask.data) + at) ? 0 : -INFINITY;
  }

  __device__ __forceinline__ int64_t mask_row(int row) const {
    return p_.mask.strides.at(batch_, head_, min(first_query_ + row, p_.q.count - 1));
  }

  __device__ int list_tiles() {
    const int own = first_query_ / kTokens;
    const int end = p_.is_causal ? min(own + 1, grid_.layout.key_tiles) : grid_.layout.key_tiles;
    const auto entry = [&](int tile, bool is_masked) {
      const bool is_cut = (tile + 1) * kTokens > p_.k.count || (p_.is_causal && tile == own);
      return static_cast<uint16_t>(tile + (is_masked || is_cut ? kPartial : 0));
    };
    if (!p_.mask.data) {
      for (int tile = threadIdx.x; tile < end; tile += kThreads)
        shared_.tiles[tile] = entry(tile, false);
      return end;
    }
    const int rows = p_.mask.strides.token == 0 ? 1 : min(kTokens, p_.q.count - first_query_);
    int count = 0;
    for (int tile = 0; tile < end; ++tile) {
      const int key = min(tile * kTokens + static_cast<int>(threadIdx.x) % kTokens, p_.k.count - 1);
      bool is_seen = false, is_masked = false;
#pragma unroll 8
      for (int row = threadIdx.x / kTokens; row < rows; row += kThreads / kTokens) {
        const float addend = mask_at(mask_row(row) + key * p_.mask.key_stride);
        is_seen |= addend != -INFINITY;
        is_masked |= addend != 0;
      }
      is_masked = __syncthreads_or(is_masked);
      if (!__syncthreads_or(is_seen)) continue;
      if (threadIdx.x == 0) shared_.tiles[count] = entry(tile, is_masked);
      ++count;
    }
    return count;
  }

  // The queries' fragments stay in the L1 cache from one tile of keys to the next.
  __device__ __forceinline__ uint4 load_queries(int stage, int step) const {
    return __ldg(reinterpret_cast<const uint4*>(queries_ + 1) + (4 * stage + step) * kThreads +
                 threadIdx.x);
  }

  // One stage of a GEMM, in batches of two k-steps. fragment(step) gives the rows.
  template <int kWidth, class Fragment>
  __device__ __forceinline__ void multiply_stage(Ring<Cores>& ring, uint32_t (&sums)[1][kWidth / 2],
                                                 const Fragment& fragment) {
    constexpr int kStepBytes = 32 * kWidth;
    uint32_t stage = 0;
#pragma unroll
    for (int batch = 0; batch < kStageBytes / kStepBytes / 2; ++batch) {
      auto& rows = fragments_[batch % 2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 words = fragment(2 * batch + i);
        memcpy(rows[i], &words, sizeof words);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) pin(rows[i / 4][0][i % 4]);
      if (batch == 0) stage = ring.await();
      Cores::begin();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Cores::template multiply<kWidth>(sums, rows[i], stage + (2 * batch + i) * kStepBytes);
      }
      Cores::end();
      if (batch == 0) ring.refill();
    }
  }

  __device__ __forceinline__ void find_scores(Ring<Cores>& ring, const TileHeader& keys,
                                              float (&scores)[kScores]) {
    uint32_t sums[1][kScores] = {};
#pragma unroll
    for (uint32_t& sum : sums[0]) pin(sum);
    const int stages = grid_.layout.qk_stages();
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      const int next = stage + 1 == stages ? 0 : stage + 1;
      multiply_stage<kTokens>(ring, sums, [&](int step) {
        // blockIdx.z is 0. With a plain copy, ptxas would load into the registers that wgmma is
        // reading, and then serialise every wgmma.
        const uint4 words = next_queries_[step];
        next_queries_[step] = load_queries(next, step);
        return uint4{words.x ^ blockIdx.z, words.y ^ blockIdx.z, words.z ^ blockIdx.z,
                     words.w ^ blockIdx.z};
      });
    }
    const auto own = [&]<class T>(const T* entries) {
      return Vector<T, 2>{__ldg(entries + own_row(0)), __ldg(entries + own_row(1))};
    };
    const auto scales = own(queries_->scales);
    Cores::drain();
#pragma unroll
    for (uint32_t& sum : sums[0]) pin(sum);

    const FactorSpec& factors = p_.qk.spec.table.factors;
    if (factors.has_x_offset || factors.has_w_offset) {
      const auto offsets = own(queries_->table_offsets);
      by_key(keys.table_offsets,
             [&](int i, int32_t offset) { sums[0][i] += offset + offsets[row_of(i)]; });
    }
    if (p_.q.is_asymmetric || p_.k.is_asymmetric) {
      const auto zeros = own(queries_->zero_points), codes = own(queries_->code_sums);
      by_key(keys.code_sums, [&](int i, int32_t sum) { sums[0][i] -= zeros[row_of(i)] * sum; });
      by_key(keys.zero_points, [&](int i, int32_t zero) { sums[0][i] -= zero * codes[row_of(i)]; });
    }
    by_key(keys.scales, [&](int i, float scale) {
      scores[i] = scales[row_of(i)] * scale * static_cast<float>(static_cast<int32_t>(sums[0][i]));
    });
  }

  __device__ __forceinline__ void apply_masks(int first_key, float (&scores)[kScores]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int last =
          min(p_.k.count - 1, p_.is_causal ? first_query_ + own_row(r) : INT32_MAX) - first_key;
      if (p_.mask.data) {
        const int64_t row = mask_row(own_row(r)) + first_key * p_.mask.key_stride;
#pragma unroll
        for (int i = 0; i < kScores; ++i) {
          if (row_of(i) != r || key_of(i) > last) continue;
          const float addend = mask_at(row + key_of(i) * p_.mask.key_stride);
          scores[i] = addend == -INFINITY ? addend : scores[i] + addend;
        }
      }
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (row_of(i) == r && key_of(i) > last) scores[i] = -INFINITY;
      }
    }
  }

  // A hidden key changes no bit here: it adds 0, and fmaxf drops the NaN of 0 times its Inf.
  __device__ __forceinline__ void add_statistics(const TileHeader& keys,
                                                 const float (&scores)[kScores]) {
    float tops[2] = {top_[0], top_[1]};
#pragma unroll
    for (int i = 0; i < kScores; ++i) tops[row_of(i)] = fmaxf(tops[row_of(i)], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float top = quad_max(tops[r]), decay = exponential(top_[r] - top);
      total_[r] *= decay;
      heaviest_[r] *= decay;
      top_[r] = top;
    }
    by_key(keys.value_factors, [&](int i, float factor) {
      const int r = row_of(i);
      const float weight = exponential(scores[i] - top_[r]);
      total_[r] += weight;
      heaviest_[r] = fmaxf(heaviest_[r], weight * factor);
    });
  }

  __device__ __forceinline__ void fit_scales() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = warp_sum(total_[r], 4), share = total == 0 ? 0 : 1 / total;
      const float heaviest = quad_max(heaviest_[r]) * share;
      const float scale =
          p_.p_scale ? *p_.p_scale : QuantParams::fit({0, heaviest}, p_.p_format, false).scale;
      gain_[r] = share / (scale * static_cast<float>(p_.p_format.highest()));
      scale_[r] = fmaf(heaviest, 0, scale);
      // Below this, torch's softmax underflows to exactly 0.
      floor_[r] = total == 0 ? 0 : __logf(total) - 103.97F;
    }
  }

  __device__ __forceinline__ void add_values(Ring<Cores>& ring, const TileHeader& keys,
                                             const float (&scores)[kScores]) {
    constexpr float kRounder = 0x1p23F;
    const auto highest = static_cast<float>(p_.p_format.highest());
    int codes[kScores];
    by_key(keys.value_factors, [&](int i, float factor) {
      const int r = row_of(i);
      const float below = scores[i] - top_[r];
      const float share = __saturatef(exponential(below) * factor * gain_[r]);
      codes[i] =
          below >= floor_[r] ? bit_cast<int>(fmaf(share, highest, kRounder)) & 255 : kNoWeight;
    });

    const FactorSpec& factors = p_.pv.spec.table.factors;
    if (factors.has_x_offset) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) row_offsets_[row_of(i)] += shared_.offsets[codes[i]];
    }
    if (p_.v.is_asymmetric) {
      by_key(keys.value_zero_points,
             [&](int i, int32_t zero) { row_offsets_[row_of(i)] -= zero * (codes[i] & 255); });
    }
    if (factors.has_w_offset) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        sums_[0][i] += keys.value_offsets[blockIdx.y * kColumns + key_of(i)];
    }

#pragma unroll
    for (uint32_t& sum : sums_[0]) pin(sum);
#pragma unroll 1
    for (int pass = 0; pass < grid_.layout.pv_passes; ++pass) {
      const uint32_t* terms = shared_.terms[pass];
      constexpr int kSteps = kStageBytes / 32 / kColumns;
#pragma unroll
      for (int first = 0; first < kTokens / 8; first += kSteps) {
        multiply_stage<kColumns>(ring, sums_, [&](int step) {
          const int* own = codes + 4 * (first + step);
          return uint4{terms[own[0]], terms[own[2]], terms[own[1]], terms[own[3]]};
        });
      }
    }
    Cores::drain();
#pragma unroll
    for (uint32_t& sum : sums_[0]) pin(sum);
  }

  __device__ __forceinline__ void store() const {
    const float value_scale = p_.v.scales.data ? *p_.v.scales.data : 1;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t offset = warp_sum(row_offsets_[r], 4);
      const int query = first_query_ + own_row(r);
      const int64_t row = p_.out_strides.at(batch_, head_, query);
      Runs<kColumns / 8, 2> runs;
      float values[kColumns / 4];
#pragma unroll
      for (int n = 0; n < kColumns / 4; ++n) {
        const int i = n / 2 * 4 + 2 * r + n % 2, feature = blockIdx.y * kColumns + key_of(i);
        values[n] = scale_[r] * value_scale *
                    static_cast<float>(static_cast<int32_t>(sums_[0][i] + offset));
        if (n % 2 == 0)
          runs.starts[n / 2] = query < p_.q.count && feature < p_.v.features ? row + feature : -1;
      }
      runs.store_reals(p_.out, p_.out_dtype, values);
    }
  }

  const AttentionProblem& p_;
  const AttentionGrid& grid_;
  Shared& shared_;
  const TileHeader* queries_;
  int group_, batch_, head_, first_query_;
  uint4 next_queries_[4];
  uint32_t fragments_[2][2][1][4];

  // For each of the thread's two queries. The greatest score starts finite, so that subtracting it
  // from a hidden one gives no NaN. The next two are relative to it, and sum over a quad of lanes.
  float top_[2] = {-FLT_MAX, -FLT_MAX}, total_[2] = {}, heaviest_[2] = {};
  float gain_[2] = {}, scale_[2] = {}, floor_[2] = {};
  uint32_t row_offsets_[2] = {}, sums_[1][kColumns / 2] = {};
};

template <class Cores, int kColumns>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ AttentionProblem p,
                                                      const __grid_constant__ AttentionGrid grid) {
  if constexpr (Cores::kIsCompiled) {
    extern __shared__ __align__(128) char memory[];
    Attention<Cores, kColumns>(p, grid, *reinterpret_cast<Shared*>(memory)).run();
  } else {
    __trap();  // The GPU was made to run the code of an older one.
  }
}

}  // namespace

void attend(const AttentionProblem& p, int first, int count, const Device& device, void* scratch) {
  const AttentionLayout layout(p);
  auto* keys = static_cast<char*>(scratch);
  const AttentionGrid grid{.layout = layout,
                           .first_group = first,
                           .groups = count,
                           .heads_per_group = p.q.heads / p.k.heads,
                           .qk = &p.qk.table().factors,
                           .pv = &p.pv.table().factors,
                           .keys = keys,
                           .queries = keys + count * layout.key_bytes() * layout.key_tiles};
  expand_tokens(p, grid);
  const bool is_narrow = layout.columns == 64;
  const auto kernel = device.capability == 90
                          ? (is_narrow ? attention_kernel<Wgmma, 64> : attention_kernel<Wgmma, 128>)
                          : (is_narrow ? attention_kernel<Mma, 64> : attention_kernel<Mma, 128>);
  const dim3 blocks(count * grid.heads_per_group * layout.query_tiles, layout.column_tiles);
  launch({"attention kernel", blocks, kThreads, sizeof(Shared)}, kernel, p, grid);
}

}  // namespace approx::cuda
