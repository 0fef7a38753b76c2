// Aligned runs of a warp's lanes, each of which shares one piece of work.
#pragma once

#include "cuda/vector.cuh"

namespace approx::cuda {

struct Team {
  int shift = 0;

  // The largest power of two that is within `most` and within a warp.
  explicit Team(int64_t most) {
    while (2 << shift <= lesser<int64_t>(most, kWarp)) ++shift;
  }

  unsigned grid(int64_t teams, int threads) const { return ceil_div(teams << shift, threads); }

  __device__ int lanes() const { return 1 << shift; }
  __device__ int lane() const { return threadIdx.x & (lanes() - 1); }
  __device__ int64_t index() const {
    return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift;
  }

  __device__ float greatest(float value) const {
    for (int distance = lanes() / 2; distance > 0; distance /= 2) {
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }
};

}  // namespace approx::cuda
