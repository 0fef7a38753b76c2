// Tables and exact floats as the reduce and direct kernels call them: one product at a time.
//
// A functor names its Code and its Sum, and functor(x, w) is a gemm.
#pragma once

#include <type_traits>

#include "cpu/gemm.h"

namespace approx::cpu {

// kHeld is the operand whose code stays the same for several products, which then share a row.
template <class SumType, int kHeld>
struct TableProduct {
  using Code = uint8_t;
  using Sum = SumType;

  const int32_t (*products)[kCodes];

  Sum operator()(Code x, Code w) const {
    return static_cast<Sum>(kHeld == kX ? products[x][w] : products[w][x]);
  }
};

template <class Real>
struct ExactProduct {
  using Code = Real;
  using Sum = std::conditional_t<std::is_same_v<Real, double>, double, float>;

  Sum operator()(Code x, Code w) const { return static_cast<Sum>(x) * static_cast<Sum>(w); }
};

template <int kHeld, class Visitor>
void visit_functor(const Gemm& gemm, const Visitor& visitor) {
  if (gemm.multiplier.spec.is_float()) {
    return visit_float(gemm.epilogue.dtype,
                       [&](auto type) { visitor(ExactProduct<decltype(type)>{}); });
  }
  const auto* products = gemm.multiplier.table().products[kHeld];
  if (gemm.has_int64_sums) return visitor(TableProduct<int64_t, kHeld>{products});
  visitor(TableProduct<uint32_t, kHeld>{products});
}

}  // namespace approx::cpu
