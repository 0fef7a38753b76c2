// The least and greatest finite value of each row, and the codes that fit them.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256, kMostBlocks = 2048;

// A range holds 0, so both ends are ordered like the bits of their magnitudes.
struct Extremes {
  uint32_t below = 0, above = 0;

  __device__ void add(float value) {
    if (!is_finite(value)) return;
    below = max(below, value < 0 ? __float_as_uint(value) : 0);
    above = max(above, value > 0 ? __float_as_uint(value) : 0);
  }
};

__device__ uint32_t warp_max(uint32_t value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// By a whole block, which has just read the row and so finds it in the cache.
template <class Value, int kCount>
__device__ void quantise_row(const RangeProblem& p, int64_t row, int64_t vectors) {
  const Value* values = static_cast<const Value*>(p.values) + row * p.length;
  uint8_t* codes = p.codes + row * p.length;
  const int32_t zero_point = p.out.zero_points ? p.out.zero_points[row] : 0;
  const Quantiser quantiser({p.out.scales[row], zero_point}, p.out.format);
  float zeros = 0;  // NaN if a value is not finite
  const auto code_of = [&](Value value) {
    zeros = fmaf(static_cast<float>(value), 0, zeros);
    return static_cast<uint8_t>(quantiser.code(static_cast<float>(value)));
  };
  if (!Vector<uint8_t, kCount>::is_aligned(codes)) vectors = 0;
#pragma unroll 2
  for (int64_t i = threadIdx.x; i < vectors; i += blockDim.x) {
    const auto vector = Vector<Value, kCount>::load(values + i * kCount);
    Vector<uint8_t, kCount> own;
#pragma unroll
    for (int j = 0; j < kCount; ++j) own[j] = code_of(vector[j]);
    own.store_whole(codes + i * kCount);
  }
  for (int64_t i = vectors * kCount + threadIdx.x; i < p.length; i += blockDim.x) {
    codes[i] = code_of(values[i]);
  }
  if (__syncthreads_or(zeros != 0) && threadIdx.x == 0) p.out.scales[row] = NAN;
}

// blockIdx.y is the part of a row.
template <class Value>
__global__ __launch_bounds__(kThreads) void ranges_kernel(RangeProblem p) {
  constexpr int kCount = 16 / sizeof(Value);
  using Values = Vector<Value, kCount>;
  __shared__ uint2 by_warp[kThreads / kWarp];
  const int64_t first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;

  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const Value* values = static_cast<const Value*>(p.values) + row * p.length;
    const int64_t vectors = Values::is_aligned(values) ? p.length / kCount : 0;
    Extremes found;
#pragma unroll 4
    for (int64_t i = first; i < vectors; i += step) {
      const Values vector = Values::load(values + i * kCount);
      for (const Value value : vector.items) found.add(static_cast<float>(value));
    }
    for (int64_t i = vectors * kCount + first; i < p.length; i += step) {
      found.add(static_cast<float>(values[i]));
    }

    uint2 ends{warp_max(found.below), warp_max(found.above)};
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = ends;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) {
        ends = {max(ends.x, by_warp[warp].x), max(ends.y, by_warp[warp].y)};
      }
      p.out.write(row * gridDim.y + blockIdx.y, bit_cast<Range>(ends));
    }
    __syncthreads();
    if (p.codes) quantise_row<Value, kCount>(p, row, vectors);
  }
}

}  // namespace

int range_parts(int64_t rows, int64_t length) {
  constexpr int64_t kValuesPerBlock = kThreads * 64;
  const int64_t room = greater<int64_t>(kMostBlocks / 2 / rows, 1);
  return static_cast<int>(lesser(room, length / kValuesPerBlock + 1));
}

void find_ranges(const RangeProblem& p) {
  const dim3 blocks(static_cast<unsigned>(lesser<int64_t>(p.rows, 8 * kMostBlocks)), p.parts);
  const auto kernel = p.dtype == Dtype::Float32   ? ranges_kernel<float>
                      : p.dtype == Dtype::Float16 ? ranges_kernel<Float16>
                                                  : ranges_kernel<BFloat16>;
  launch({"range kernel", blocks, p.length <= 1024 ? 64 : kThreads}, kernel, p);
}

}  // namespace approx::cuda
