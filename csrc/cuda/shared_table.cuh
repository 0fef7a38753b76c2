// Moves a functor's table to shared memory. Lanes look up unrelated entries, which its banks serve
// several times faster than L1 does.
#pragma once

#include "core/portable.h"

namespace approx::cuda {

// All kThreads of the block call this, and pass a barrier before they use the functor.
template <int kThreads, class Functor>
__device__ __forceinline__ void share_table(Functor& functor, uint4* shared) {
  constexpr int kVectors = Functor::kTableBytes / 16;
  static_assert(kVectors % kThreads == 0);
  const auto* global = reinterpret_cast<const uint4*>(functor.table);
#pragma unroll
  for (int i = 0; i < kVectors; i += kThreads) {
    shared[i + threadIdx.x] = __ldg(global + i + threadIdx.x);
  }
  functor.table = reinterpret_cast<decltype(functor.table)>(shared);
}

}  // namespace approx::cuda
