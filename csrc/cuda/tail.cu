// The tail of a fused layer as a pass of its own.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/tail.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256, kRuns = 2;

// Covers the outputs [begin, end), in whole runs.
template <int kRun>
__global__ __launch_bounds__(kThreads) void tail_kernel(const __grid_constant__ TailProblem p,
                                                        int64_t begin, int64_t end) {
  Runs<kRuns, kRun> runs;
  float values[kRuns * kRun];
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    const int64_t at = begin + ((int64_t{blockIdx.x} * kRuns + r) * kThreads + threadIdx.x) * kRun;
    runs.starts[r] = at < end ? at : -1;
    const auto run = Vector<float, kRun>::load(p.outputs + (at < end ? at : begin));
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[r * kRun + i] = run[i];
  }
  runs.apply(p.tail, p.tail.quantiser(), values);
}

template <int kRun>
void cover(const TailProblem& p, int64_t begin, int64_t end) {
  if (begin == end) return;
  const auto blocks = static_cast<unsigned>(ceil_div(end - begin, kRuns * kThreads * kRun));
  launch({"tail kernel", blocks, kThreads}, tail_kernel<kRun>, p, begin, end);
}

}  // namespace

void apply_tail(const TailProblem& p) {
  cover<4>(p, 0, p.count / 4 * 4);
  cover<1>(p, p.count / 4 * 4, p.count);
}

}  // namespace approx::cuda
