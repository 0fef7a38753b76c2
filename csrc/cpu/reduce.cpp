// The reduce kernel: each output is a dot product along K, with nothing prepared. It serves a few
// rows, and every multiplier. The rows are the activations.
#include "cpu/blocks.h"
#include "cpu/compiled.h"
#include "cpu/vectors.h"
#include "multiplier/visit.h"

namespace approx::cpu {
namespace {

// Sums run in a fixed number of lanes and then a tree, so that the loop vectorises and the order of
// the additions is the same on every machine.
template <class Functor>
void vector_loop(const void* erased, const Block& block) {
  using Code = typename Functor::Code;
  using Sum = typename Functor::Sum;
  constexpr int kLanes = 16;
  const Functor functor = *static_cast<const Functor*>(erased);
  for (int r = 0; r < block.rows.count; ++r) {
    for (int c = 0; c < block.columns.count; ++c) {
      const Code *x = block.rows.row<Code>(r), *w = block.columns.row<Code>(c);
      Sum lanes[kLanes] = {};
      int left = block.depth;
      for (; left >= kLanes; left -= kLanes, x += kLanes, w += kLanes) {
#pragma GCC unroll 1
        for (int i = 0; i < kLanes; ++i) lanes[i] += multiply_codes(functor, x[i], w[i]);
      }
#pragma GCC unroll 1
      for (int i = 0; i < left; ++i) lanes[i] += multiply_codes(functor, x[i], w[i]);
      for (int half = kLanes / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
      }
      static_cast<Sum*>(block.sums)[r * block.stride + c] += lanes[0];
    }
  }
}

template <int kColumns, class Functor, class Code, class Sum>
void add_columns(Functor functor, const Code* x, const Code* w, int64_t stride, int depth,
                 Sum* sums) {
  Sum totals[kColumns] = {};
  for (int k = 0; k < depth; ++k) {
    for (int c = 0; c < kColumns; ++c) {
      totals[c] += multiply_codes(functor, x[k], w[c * stride + k]);
      keep_scalar(totals[c]);
    }
  }
  for (int c = 0; c < kColumns; ++c) sums[c] += totals[c];
}

// Look-ups in an 8-bit table gain nothing from vectors, and are bound by the cache instead. Here
// four columns share each activation code, and so the row of the table that it selects.
template <class Functor>
void lookup_loop(const void* erased, const Block& block) {
  const Functor functor = *static_cast<const Functor*>(erased);
  const Block::Rows weights = block.columns;
  const int depth = block.depth;
  for (int r = 0; r < block.rows.count; ++r) {
    const auto* x = block.rows.row<uint8_t>(r);
    auto* sums = static_cast<typename Functor::Sum*>(block.sums) + r * block.stride;
    int c = 0;
    for (; c + 4 <= weights.count; c += 4) {
      add_columns<4>(functor, x, weights.row<uint8_t>(c), weights.stride, depth, sums + c);
    }
    for (; c < weights.count; ++c) {
      add_columns<1>(functor, x, weights.row<uint8_t>(c), 0, depth, sums + c);
    }
  }
}

// The table rows of 32 codes stay in L1 while all the columns pass.
constexpr Blocking kLookupBlocking{{kReduceTile.rows}, {kReduceTile.columns, 4}, 32, true};

}  // namespace

void reduce(const Gemm& gemm, const ReduceSettings& settings) {
  const auto run = [&]<class Functor>(const Functor& functor) {
    using Sum = typename Functor::Sum;
    if constexpr (sizeof(typename Functor::Code) == 1) {
      for_each_block<Sum>(gemm, kLookupBlocking, lookup_loop<Functor>, &functor);
    } else {
      const BlockLoop loop = compiled_for<vector_loop<Functor>>(settings.isa);
      for_each_block<Sum>(gemm, kReduceBlocking, loop, &functor);
    }
  };
  const Spec& spec = gemm.multiplier.spec;
  if (spec.is_compiled()) return reduce_compiled(gemm);
  if (spec.is_function()) return visit_function(gemm.multiplier, run);
  if (spec.is_float()) return visit_exact_product(gemm.epilogue.dtype, run);
  visit_byte_table<kX>(gemm.multiplier, gemm.has_int64_sums, run);
}

}  // namespace approx::cpu
