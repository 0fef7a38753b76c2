// Chains (see ordered_chains.cuh) of float16 or bfloat16 sums that round to nearest.
#include "accumulator/visit.h"
#include "cuda/ordered_chains.cuh"

namespace approx::cuda {
namespace {

// The adder below starts from nothing.
template <class Functor>
struct FloatProduct : Functor {
  using Operand = typename Functor::Operand;

  __device__ float add_to(Operand x, Operand w, float /*start*/) const { return (*this)(x, w); }
};

// Rounding twice can differ from rounding once, but not if the first rounding is to odd: to
// whichever float32 neighbour of the sum has its last bit set (Boldo and Melquiond, 2008).
template <class Narrow>
struct NearestChain {
  using Sum = float;

  __device__ Sum start() const { return 0; }
  __device__ Sum step(Sum state, const auto& product) const {
    const float p = product(0), below = __fadd_rd(state, p), above = __fadd_ru(state, p);
    return static_cast<float>(Narrow((bit_cast<uint32_t>(below) & 1) != 0 ? below : above));
  }
  __device__ Sum finish(Sum state) const { return state; }
};

template <class Functor>
void chain(const Problem& p, const Spec& spec, const Functor& functor) {
  const Dtype dtype = code_dtype(spec, p.epilogue.dtype);
  const FloatProduct<Functor> product{functor};
  if (p.accumulator.exponent_bits == 8) {
    return launch_chained(p, dtype, product, NearestChain<BFloat16>{});
  }
  launch_chained(p, dtype, product, NearestChain<Float16>{});
}

}  // namespace

void chain_floats(const Problem& p, const Multiplier& multiplier) {
  const Spec& spec = multiplier.spec;
  if (spec.family != Family::MantissaSum) return chain(p, spec, ExactProduct<float>{});
  chain(p, spec, MantissaSum{static_cast<uint32_t>(spec.floats.offset)});
}

}  // namespace approx::cuda
