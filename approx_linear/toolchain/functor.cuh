// Follows a model, and makes it a functor (see csrc/multiplier/functor.h) and a warm-up kernel.
namespace approx {

template <class Operands>
struct Compiled : Operands {
  using Operand = c::model::al_operand;
  using Sum = c::model::al_sum;

  // A gate-level model would take minutes to compile if each of a tile's products had a copy.
  __noinline__ static Sum call(Operand x, Operand w) { return c::model::al_product(x, w); }

  __forceinline__ Sum operator()(Operand x, Operand w) const {
    if constexpr (c::model::kAlLarge != 0) {
      return call(x, w);
    } else {
      return c::model::al_product(x, w);
    }
  }
};

// A model may fill its tables on its first call, which must be over before threads share them.
__global__ void warm_up_kernel() {
  volatile c::model::al_operand one = 1;
  volatile c::model::al_sum product = c::model::al_model(one, one);
}

}  // namespace approx
