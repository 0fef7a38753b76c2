// The two passes around the ordinary products that stand for a gradient table of low rank.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256, kElements = 4 * kThreads;  // of a block

unsigned blocks_for(const TermsProblem& p) {
  return static_cast<unsigned>(ceil_div(p.count, kElements));
}

// Calls body(quantiser, i) for this thread's elements.
template <class Body>
__device__ void for_each_element(const TermsProblem& p, const Body& body) {
  const bool has_one_scale = p.run() == p.count;
  const Quantiser common(p.scales.at(0, 0), p.format);
#pragma unroll
  for (int step = 0; step < kElements; step += kThreads) {
    const int64_t i = int64_t{blockIdx.x} * kElements + step + threadIdx.x;
    if (i < p.count) body(has_one_scale ? common : p.quantiser_at(i), i);
  }
}

// A thread that wrote its own element's terms would fill a part of each sector at a time. So the
// block quantises its elements into shared memory, and then writes neighbouring terms together.
template <class Value, class Term>
__global__ __launch_bounds__(kThreads) void stack_kernel(StackProblem p, Divisor terms) {
  __shared__ int rows[kElements];
  __shared__ float scales[kElements], zeros[kElements];
  const int64_t first = int64_t{blockIdx.x} * kElements;
  for_each_element(p, [&](const Quantiser& quantiser, int64_t i) {
    const auto value = static_cast<float>(static_cast<const Value*>(p.values)[i]);
    rows[i - first] = static_cast<int>(p.row_of(quantiser, value) - p.maps);
    scales[i - first] = quantiser.scale;
    zeros[i - first] = quantiser.zero;
  });
  __syncthreads();
  const int count = static_cast<int>(lesser<int64_t>(kElements, p.count - first)) * p.terms;
  Term* out = static_cast<Term*>(p.out) + first * p.terms;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) {
    const auto [at, term] = terms.divide(i);
    out[i] = Term(StackProblem::entry(p.maps + rows[at], term, scales[at], zeros[at]));
  }
}

template <class Value, class Term>
__global__ __launch_bounds__(kThreads) void unstack_kernel(UnstackProblem p) {
  for_each_element(
      p, [&](const Quantiser& quantiser, int64_t i) { p.compute<Value, Term>(quantiser, i); });
}

}  // namespace

void stack_terms(const StackProblem& p) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) {
    visit_quantisable(p.out_dtype, [&]<class Term>(Term) {
      launch({"stack kernel", blocks_for(p), kThreads}, stack_kernel<Value, Term>, p,
             Divisor(p.terms));
    });
  });
}

void unstack_terms(const UnstackProblem& p) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) {
    visit_quantisable(p.out_dtype, [&]<class Term>(Term) {
      launch({"unstack kernel", blocks_for(p), kThreads}, unstack_kernel<Value, Term>, p);
    });
  });
}

}  // namespace approx::cuda
