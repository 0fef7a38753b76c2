// The tail of a fused layer (core/tail.h), on outputs that a thread holds in registers.
#pragma once

#include "core/tail.h"
#include "cuda/vector.cuh"

namespace approx::cuda {

// kRuns runs of kRun adjacent outputs, each aligned to its size. A negative start marks a run that
// lies outside the output.
template <int kRuns, int kRun>
struct Runs {
  int64_t starts[kRuns];

  template <class Out, class Value>
  __device__ __forceinline__ void store(void* out, const Value (&values)[kRuns * kRun]) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      Vector<Out, kRun> run;
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = static_cast<Out>(values[r * kRun + i]);
      if (starts[r] >= 0) run.store_whole(static_cast<Out*>(out) + starts[r]);
    }
  }

  __device__ __forceinline__ void store_reals(void* out, Dtype dtype,
                                              const float (&values)[kRuns * kRun]) const {
    if (dtype == Dtype::Float32) return store<float>(out, values);
    if (dtype == Dtype::Float16) return store<Float16>(out, values);
    store<BFloat16>(out, values);
  }

  // Brings the residual of the runs that start so many outputs later into the L1 cache.
  __device__ __forceinline__ void prefetch(const Tail& tail, int ahead) const {
    if (!tail.residual) return;
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const char* at =
          static_cast<const char*>(tail.residual) + (starts[r] + ahead) * size_of(tail.dtype);
      if (starts[r] >= 0) asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
    }
  }

  __device__ __forceinline__ void apply(const Tail& tail, const Quantiser& quantiser,
                                        float (&values)[kRuns * kRun]) const {
    if (tail.residual) {
      if (tail.dtype == Dtype::Float32) add<float>(tail.residual, values);
      if (tail.dtype == Dtype::Float16) add<Float16>(tail.residual, values);
      if (tail.dtype == Dtype::BFloat16) add<BFloat16>(tail.residual, values);
    }
    // 0 times a value is 0 or NaN, so one instruction a value finds NaN and Inf.
    float zeros = 0;
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) zeros = fmaf(values[i], 0, zeros);
    if (zeros != 0) *tail.non_finite = NAN;

    tail.activation.apply(values);
    if (tail.values) store_reals(tail.values, tail.dtype, values);
    if (tail.codes) {
      int codes[kRuns * kRun];
#pragma unroll
      for (int i = 0; i < kRuns * kRun; ++i) codes[i] = quantiser.code(values[i]);
      store<uint8_t>(tail.codes, codes);
    }
  }

 private:
  template <class Value>
  __device__ __forceinline__ void add(const void* residual, float (&values)[kRuns * kRun]) const {
    Vector<Value, kRun> runs[kRuns];
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      runs[r] = Vector<Value, kRun>::load(static_cast<const Value*>(residual) +
                                          greater<int64_t>(starts[r], 0));
    }
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      values[i] += static_cast<float>(runs[i / kRun][i % kRun]);
    }
  }
};

}  // namespace approx::cuda
