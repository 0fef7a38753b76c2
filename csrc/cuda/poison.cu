// Writes NaN to the outputs that read a non-finite value. It returns at once when there is none.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = kFlagBytes / sizeof(uint64_t), kBlocks = 128;

// A warp searches each line of `side`.
__device__ void poison_lines(const PoisonProblem::Operand& operand, const Epilogue& epilogue,
                             const OperandParams& side, const OperandParams& other) {
  if (!operand.flags) return;
  if (!__syncthreads_or(reinterpret_cast<const uint64_t*>(operand.flags)[threadIdx.x] != 0)) return;

  const int lane = threadIdx.x % kWarp, channels = static_cast<int>(operand.source.channel.size);
  const int lines = static_cast<int>(operand.source.group.size) * side.count;
  for (int i = (blockIdx.x * kThreads + threadIdx.x) / kWarp; i < lines;
       i += kBlocks * kThreads / kWarp) {
    const int group = i / side.count, line = i % side.count;
    bool finite = true;
    for (int k = lane; k < operand.window.taps * channels; k += kWarp) {
      finite &= operand.is_finite_at(group, line, k / channels, k % channels);
    }
    if (__all_sync(kAllLanes, finite)) continue;
    const auto own = side.params<float>(group, line);
    for (int j = lane; j < other.count; j += kWarp) {
      epilogue.store(NAN, own, other.params<float>(group, j));
    }
  }
}

__global__ __launch_bounds__(kThreads) void poison_kernel(const __grid_constant__ PoisonProblem p) {
  poison_lines(p.x, p.epilogue, p.epilogue.rows, p.epilogue.columns);
  poison_lines(p.w, p.epilogue, p.epilogue.columns, p.epilogue.rows);
}

}  // namespace

void poison(const PoisonProblem& problem) {
  launch({"poison kernel", kBlocks, kThreads}, poison_kernel, problem);
}

}  // namespace approx::cuda
