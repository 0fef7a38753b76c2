// The factored kernel: an int8 matrix product whose rows are expanded from codes on chip.
//
// Each thread loads the codes of its own four rows, so the gather of a convolution is only an
// address. It looks their terms up in shared memory, straight into the tensor cores' fragments.
// The columns were expanded beforehand, so the planner gives that role to the smaller operand.
// Two or three blocks share a multiprocessor, and one multiplies while another stores.
#include "cuda/bands.cuh"
#include "cuda/fragments.cuh"
#include "cuda/launch.cuh"
#include "cuda/store.cuh"
#include "cuda/tensor_cores.cuh"
#include "cuda/terms.cuh"

namespace approx::cuda {
namespace {

constexpr int kRowsPerThread = 4;

struct FactoredGrid {
  Terms terms;
  const char* expanded;
  Divisor vectors_per_tap;
  int row_tiles, column_tiles, steps_per_split;
};

// A batch is what the tensor cores run while the next is expanded. A stage is two batches.
template <class Cores, int kWidth, int kColumns>
struct Layout {
  // In k-steps of 32 bytes. Cards without wgmma may have 100 KiB, and shorter stages let two blocks
  // share that.
  static constexpr int kBatchSteps = kWidth > 1 && std::is_same_v<Cores, Wgmma> ? 2 : 1;
  static constexpr int kStages = kWidth / kBatchSteps;  // in a step
  static constexpr int kStepBytes = 32 * kColumns, kStageBytes = 2 * kBatchSteps * kStepBytes;

  union {
    struct {
      uint32_t table[kCodes][kWarp];  // a copy for each lane, so that no look-up conflicts
      char slots[kSlots][kStageBytes];
    } operands;
    Tile<uint32_t, kFactoredRows, kColumns, kGroupThreads> staging;
    TileParams<uint32_t, kFactoredRows, kColumns> params;
  };
  uint64_t barriers[kSlots];
};
static_assert(sizeof(Layout<Mma, 4, 64>) <= factored_bytes(false, 64) &&
              sizeof(Layout<Mma, 4, 128>) <= factored_bytes(false, 128) &&
              sizeof(Layout<Wgmma, 4, 64>) <= factored_bytes(true, 64) &&
              sizeof(Layout<Wgmma, 4, 128>) <= factored_bytes(true, 128));

// Which rows a thread holds is free to choose. These put a warp's sums on 32 different banks.
__device__ __forceinline__ int row_in_tile(int r) {
  const int quad = threadIdx.x % kWarp / 4;
  return threadIdx.x / kWarp * kWarp + quad / 4 * 16 + quad % 4 + 4 * r;
}

struct Place {
  int group, row, column_tile;

  __device__ Place(const FactoredGrid& grid) {
    const BandedTile<16> tile(blockIdx.x, grid.row_tiles, grid.column_tiles);
    group = tile.group;
    row = tile.row * kFactoredRows;
    column_tile = tile.column;
  }
};

// The codes of a thread's rows, a step at a time.
class RowCodes {
 public:
  __device__ RowCodes(const Stage& p, const FactoredGrid& grid, const Place& place)
      : p_(p), grid_(grid), x_(p.x.of_group<uint8_t>(place.group)) {
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      offsets_[r] =
          p.window.first_pixel(min(place.row + row_in_tile(r), p.rows - 1)) * p.padded_channels;
      pin(offsets_[r]);
    }
  }

  __device__ __forceinline__ void load(int step, uint32_t (&codes)[kRowsPerThread][4]) const {
    const int v = (grid_.terms.first + step) * kStepVectors + threadIdx.x % kStepVectors;
    const auto [tap, vector] =
        grid_.vectors_per_tap.divide(min(v, p_.padded_depth() / kVectorCodes - 1));
    const uint32_t offset = p_.window.tap_pixel(tap) * p_.padded_channels + vector * kVectorCodes;
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(codes[r][0]), "=r"(codes[r][1]), "=r"(codes[r][2]), "=r"(codes[r][3])
                   : "l"(x_ + (offsets_[r] + offset)));
    }
  }

 private:
  const Stage& p_;
  const FactoredGrid& grid_;
  const uint8_t* x_;
  uint32_t offsets_[kRowsPerThread];
};

// Streams the stages of the expanded columns, pass after pass, through the ring.
template <class Cores, int kStageBytes>
class ColumnRing {
 public:
  __device__ ColumnRing(uint32_t slots, uint32_t barriers, const char* source, int stages,
                        int skipped_stages, int passes)
      : slots_(slots),
        barriers_(barriers),
        source_(source),
        stages_(stages),
        skipped_(skipped_stages),
        passes_left_(passes),
        stages_left_(stages) {
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) fetch(slot);
  }

  // The address of the next stage, once it has arrived.
  __device__ __forceinline__ uint32_t await() {
    const uint32_t slot = next_ % kSlots;
    Cores::await(barriers_ + 8 * slot, next_++ / kSlots % 2);
    return slots_ + slot * kStageBytes;
  }

  // Refills the slot of the stage before the awaited one, which this warp has finished with.
  __device__ __forceinline__ void refill() {
    __syncthreads();
    fetch((next_ + kSlots - 2) % kSlots);
  }

 private:
  __device__ __forceinline__ void fetch(uint32_t slot) {
    Cores::template fetch<kStageBytes>(slots_ + slot * kStageBytes, barriers_ + 8 * slot,
                                       passes_left_ > 0 ? source_ : nullptr);
    source_ += kStageBytes;
    if (--stages_left_ > 0) return;
    source_ += int64_t{skipped_} * kStageBytes;
    stages_left_ = stages_;
    --passes_left_;
  }

  uint32_t slots_, barriers_, next_ = 0;
  const char* source_;
  int stages_, skipped_, passes_left_, stages_left_;
};

__device__ __forceinline__ void fill_table(uint32_t (&table)[kCodes][kWarp], const uint2 terms) {
#pragma unroll
  for (int i = 0; i < 2 * kWarp / 4; ++i) {
    const uint32_t word = i % 2 == 0 ? terms.x : terms.y;
    uint32_t* copies = table[threadIdx.x + i % 2 * kGroupThreads];
    reinterpret_cast<uint4*>(copies)[(i / 2 + threadIdx.x) % 8] = {word, word, word, word};
  }
}

// Fills the fragments of the k-steps from `first` on.
template <int kWidth, int kSteps>
__device__ __forceinline__ void expand_rows(const uint32_t (&table)[kCodes][kWarp],
                                            const uint32_t (&codes)[kRowsPerThread][4], int first,
                                            uint32_t (&fragments)[kSteps][2][4]) {
  const auto* bytes = reinterpret_cast<const char*>(table);
#pragma unroll
  for (int i = 0; i < 2 * kSteps * kRowsPerThread; ++i) {
    const int r = i % kRowsPerThread, unit = i / kRowsPerThread;
    fragments[unit / 2][r / 2][unit % 2 * 2 + r % 2] =
        expanded_word<kWidth>(2 * first + unit, [&](int j) {
          // One dot product picks the byte, scales it to a table row, and adds the lane.
          const uint32_t at = __dp4a(codes[r][j / 4], 128U << j % 4 * 8, threadIdx.x % kWarp * 4);
          return *reinterpret_cast<const uint32_t*>(bytes + at);
        });
  }
#pragma unroll
  for (int i = 0; i < 8 * kSteps; ++i) pin(fragments[i / 8][i / 4 % 2][i % 4]);
}

template <class Cores, int kWidth, int kColumns>
__device__ __forceinline__ void multiply_tile(const Stage& p, const FactoredGrid& grid,
                                              const Place& place,
                                              Layout<Cores, kWidth, kColumns>& shared,
                                              uint32_t (&sums)[2][kColumns / 2]) {
  using L = Layout<Cores, kWidth, kColumns>;
  const Terms& terms = grid.terms;
  const int first = blockIdx.y * grid.steps_per_split, passes = terms.passes.count;
  const int steps = min(grid.steps_per_split, terms.count - first);
  const auto load_terms = [&](int pass) {
    return uint2{terms_of(terms, pass, threadIdx.x),
                 terms_of(terms, pass, threadIdx.x + kGroupThreads)};
  };

  const RowCodes rows(p, grid, place);
  uint32_t codes[kRowsPerThread][4], next_codes[kRowsPerThread][4];
  rows.load(first, next_codes);
  uint2 next_terms = load_terms(0);

  const uint32_t barriers = shared_address(shared.barriers);
  Cores::start(barriers);
  const int64_t tile = int64_t{place.group} * grid.column_tiles + place.column_tile;
  ColumnRing<Cores, L::kStageBytes> ring(
      shared_address(shared.operands.slots), barriers,
      grid.expanded + (tile * passes * terms.count + first) * L::kStages * L::kStageBytes,
      steps * L::kStages, (terms.count - steps) * L::kStages, passes);

  uint32_t fragments[2][L::kBatchSteps][2][4];
#pragma unroll 1
  for (int pass = 0, step = 0; pass < passes;) {
    if (step == 0) {
      __syncthreads();
      fill_table(shared.operands.table, next_terms);
      next_terms = load_terms(min(pass + 1, passes - 1));
      __syncthreads();
    }
    if (++step == steps) step = 0, ++pass;
    memcpy(codes, next_codes, sizeof codes);
    rows.load(first + step, next_codes);

    uint32_t stage = 0;
#pragma unroll
    for (int batch = 0; batch < 2 * L::kStages; ++batch) {
      expand_rows<kWidth>(shared.operands.table, codes, batch * L::kBatchSteps,
                          fragments[batch % 2]);
      if (batch % 2 == 0) stage = ring.await();
      Cores::begin();
#pragma unroll
      for (int i = 0; i < L::kBatchSteps; ++i) {
        Cores::template multiply<kColumns>(
            sums, fragments[batch % 2][i],
            stage + (batch % 2 * L::kBatchSteps + i) * L::kStepBytes);
      }
      Cores::end();
      if (batch % 2 == 0) ring.refill();
    }
  }
  Cores::drain();
#pragma unroll
  for (int i = 0; i < kColumns; ++i) pin(sums[i % 2][i / 2]);
}

template <int kColumns>
__device__ __forceinline__ void store_vectors(const Stage& stage, const Destination& to,
                                              const Place& place,
                                              TileParams<uint32_t, kFactoredRows, kColumns>& params,
                                              const uint32_t (&sums)[2][kColumns / 2]) {
  const int column = place.column_tile * kColumns;
  const Quantiser quantiser = to.tail.quantiser();
  params.template fill<kGroupThreads>(stage, place.group, place.row, column, threadIdx.x);
  __syncthreads();
#pragma unroll 1
  for (int part = 0; part < kColumns / 16 && column + part / 2 * 32 < stage.columns; ++part) {
    uint32_t own[16];
    if (part % 2 == 0) {
      select_part(sums[0], part / 2, own);
    } else {
      select_part(sums[1], part / 2, own);
    }
    const int row = row_in_tile(part % 2 * 2);
    params.template store<true>(stage, to, quantiser, row, row + 4, part / 2 * 32, own);
  }
}

template <class Cores, int kWidth, int kColumns>
__global__ __launch_bounds__(kGroupThreads, kColumns == 64 ? 3 : 2) void factored_kernel(
    const __grid_constant__ Stage stage, const __grid_constant__ FactoredGrid grid,
    const __grid_constant__ Destination to) {
  if constexpr (Cores::kIsCompiled) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<Layout<Cores, kWidth, kColumns>*>(memory);
    const Place place(grid);
    const int column = place.column_tile * kColumns;
    prefetch_residual(stage, to, place.group, place.row + threadIdx.x, column, kColumns);
    uint32_t sums[2][kColumns / 2] = {};
    multiply_tile<Cores>(stage, grid, place, shared, sums);

    __syncthreads();
    if (to.has_vectors) return store_vectors(stage, to, place, shared.params, sums);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int half = i / (kColumns / 2), j = i % (kColumns / 2);
      const int own = column_at(j / 4 * 8 + j % 2) + threadIdx.x % 4 * 4;
      shared.staging.sums[row_in_tile(2 * half + j / 2 % 2)][own] = sums[half][j];
    }
    shared.staging.store(stage, {place.group, place.row, stage.rows, column, blockIdx.y == 0});
  } else {
    __trap();  // The GPU was made to run the code of an older one.
  }
}

template <class Cores, int kWidth, int kColumns>
void launch_factored(const Stage& p, const Terms& terms, const void* expanded, int splits,
                     const Tail* tail) {
  const FactoredGrid grid{.terms = terms,
                          .expanded = static_cast<const char*>(expanded),
                          .vectors_per_tap = p.padded_channels / kVectorCodes,
                          .row_tiles = ceil_div(p.rows, kFactoredRows),
                          .column_tiles = ceil_div(p.columns, kColumns),
                          .steps_per_split = ceil_div(terms.count, splits)};
  const dim3 blocks(p.groups * grid.row_tiles * grid.column_tiles,
                    ceil_div(terms.count, grid.steps_per_split));
  launch({"factored kernel", blocks, kGroupThreads, sizeof(Layout<Cores, kWidth, kColumns>)},
         factored_kernel<Cores, kWidth, kColumns>, p, grid, Destination(p, tail));
}

template <class Cores, int kColumns>
auto launcher(int width) {
  return width == 4   ? launch_factored<Cores, 4, kColumns>
         : width == 2 ? launch_factored<Cores, 2, kColumns>
                      : launch_factored<Cores, 1, kColumns>;
}

}  // namespace

void factored(const Stage& stage, const Terms& terms, const void* expanded,
              const FactoredSettings& settings, const Tail* tail) {
  const bool is_128 = settings.tile_columns == 128;
  const auto by_width = settings.wgmma ? (is_128 ? launcher<Wgmma, 128> : launcher<Wgmma, 64>)
                                       : (is_128 ? launcher<Mma, 128> : launcher<Mma, 64>);
  by_width(terms.passes.width)(stage, terms, expanded, settings.splits, tail);
}

}  // namespace approx::cuda
