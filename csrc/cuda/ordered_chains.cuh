// The fast form of the ordered kernel: 64 sums to a thread, each a chain of steps in one register.
//
// Its functors have add_to(x, w, start), which is start + product. Its adders have:
//
//   Sum start() const                   the state of an empty sum
//   Sum step(Sum state, product) const  where product(start) calls add_to
//   Sum finish(Sum state) const         the sum that a state stands for
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ordered.cuh"
#include "cuda/settings.h"

namespace approx::cuda {

// The one table that a block keeps in shared memory: the share_table() of its functor or of its
// adder fills it.
extern __shared__ uint4 chained_table[];

template <class Adder>
struct ChainedSums {
  static constexpr int kRows = 16, kColumns = 4;
  using Sum = typename Adder::Sum;

  Sum states[kRows * kColumns];

  __device__ __forceinline__ explicit ChainedSums(const Adder& adder) {
#pragma unroll
    for (Sum& state : states) state = adder.start();
  }

  template <class Functor, class Load>
  __device__ __forceinline__ void add(const Functor& functor, const Adder& adder,
                                      const Schedule& /*schedule*/, int k, int end,
                                      const Load& load) {
#pragma unroll 1
    for (; k < end; ++k) {
      const auto operands = load(k);
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        states[i] = adder.step(states[i], [&](Sum start) {
          return functor.add_to(operands.x[i / kColumns], operands.w[i % kColumns], start);
        });
      }
    }
  }

  __device__ __forceinline__ void finish_chunk(const Adder& adder, Sum* totals) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      totals[i] += adder.finish(states[i]);
      states[i] = adder.start();
    }
  }
};

template <class T>
constexpr bool kSharesTable = requires(T value) { value.share_table(); };

// A block with a table has its multiprocessor to itself, and so twice the registers.
template <class Functor, class Adder>
__global__ __launch_bounds__(kOrderedThreads,
                             kSharesTable<Functor> || kSharesTable<Adder>
                                 ? 1
                                 : 2) void chained_kernel(const __grid_constant__ Problem p,
                                                          const __grid_constant__ OrderedGrid grid,
                                                          Functor functor, Adder adder) {
  // The tile's first barrier makes the table visible.
  if constexpr (kSharesTable<Functor>) functor.share_table();
  if constexpr (kSharesTable<Adder>) adder.share_table();
  using Tile = OrderedTile<Functor, Adder, ChainedSums<Adder>>;
  static_assert(Tile::kRows == kChainedTile && Tile::kColumns == kChainedTile);
  Tile::run(p, grid, functor, adder);
}

template <class Functor, class Adder>
void launch_chained(const Problem& p, Dtype code_dtype, const Functor& functor,
                    const Adder& adder) {
  constexpr bool kHasTable = kSharesTable<Functor> || kSharesTable<Adder>;
  if constexpr (!kSharesTable<Functor> || !kSharesTable<Adder>) {  // No plan asks for both.
    const int rows = ceil_div(p.rows, kChainedTile), columns = ceil_div(p.columns, kChainedTile);
    const unsigned blocks = p.groups * rows * columns;
    launch({"ordered kernel", blocks, kOrderedThreads, kHasTable ? table_bytes(2) : 0},
           chained_kernel<Functor, Adder>, p, {rows, columns, Schedule(p), code_dtype}, functor,
           adder);
  }
}

// For the Paths of OrderedSettings beyond Direct and General.
void chain_integers(const Problem& problem, const Multiplier& multiplier,
                    const OrderedSettings& settings);
void chain_floats(const Problem& problem, const Multiplier& multiplier);

}  // namespace approx::cuda
