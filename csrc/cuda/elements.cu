// The two passes over an operand that the backward pass makes: dequantising, and the clipping mask.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace approx::cuda {
namespace {

// A thread has kLoads loads in flight before it uses the first.
constexpr int kThreads = 256, kLoads = 4;

template <class Out, class Value, int kCount>
__device__ void apply(const DequantiseProblem& p, const Quantiser& quantiser,
                      const Vector<Value, kCount>& values, Out* out) {
  Vector<Out, kCount> results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) results[i] = Out(p(quantiser, static_cast<float>(values[i])));
  results.store_whole(out);
}

// Few values clip, so the gradient is not read and hardly written.
template <class Out, class Value, int kCount>
__device__ void apply(const MaskProblem&, const Quantiser& quantiser,
                      const Vector<Value, kCount>& values, Out* grad) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (quantiser.clips(static_cast<float>(values[i]))) grad[i] = Out{};
  }
}

// Covers elements [begin, end): whole vectors, each within one scale.
template <class Pass, class Value, class Out, int kCount>
__global__ __launch_bounds__(kThreads) void elements_kernel(Pass p, int64_t begin, int64_t end) {
  using Values = Vector<Value, kCount>;
  constexpr int kStep = kThreads * kCount;
  const int64_t first = begin + int64_t{blockIdx.x} * kLoads * kStep + threadIdx.x * kCount;
  Values values[kLoads]{};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int64_t at = first + i * kStep;
    if (at < end) values[i] = Values::load(static_cast<const Value*>(p.values) + at);
  }

  const bool has_one_scale = p.run() == p.count;
  Quantiser quantiser(p.scales.at(0, 0), p.format);
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int64_t at = first + i * kStep;
    if (at >= end) return;
    if (!has_one_scale) quantiser = p.quantiser_at(at);
    apply(p, quantiser, values[i], static_cast<Out*>(p.out) + at);
  }
}

template <class Value, class Out, int kCount, class Pass>
void cover(const char* name, const Pass& p, int64_t begin, int64_t end) {
  if (begin == end) return;
  const auto blocks = static_cast<unsigned>(ceil_div(end - begin, kLoads * kThreads * kCount));
  launch({name, blocks, kThreads}, elements_kernel<Pass, Value, Out, kCount>, p, begin, end);
}

template <class Value, class Out, class Pass>
void run_pass(const char* name, const Pass& p) {
  constexpr int kCount = 16 / lesser(sizeof(Value), sizeof(Out));
  const auto addresses = reinterpret_cast<uintptr_t>(p.values) | reinterpret_cast<uintptr_t>(p.out);
  const bool has_vectors = addresses % 16 == 0 && (p.run() == p.count || p.run() % kCount == 0);
  const int64_t in_vectors = has_vectors ? p.count / kCount * kCount : 0;
  cover<Value, Out, kCount>(name, p, 0, in_vectors);
  cover<Value, Out, 1>(name, p, in_vectors, p.count);
}

}  // namespace

void dequantise(const DequantiseProblem& p) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) {
    visit_quantisable(p.out_dtype,
                      [&]<class Out>(Out) { run_pass<Value, Out>("dequantise kernel", p); });
  });
}

void mask(const MaskProblem& p) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) { run_pass<Value, Value>("mask kernel", p); });
}

}  // namespace approx::cuda
