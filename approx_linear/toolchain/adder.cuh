// Follows a model in the namespace c::adder, and makes it an adder (see csrc/accumulator/adders.h).
namespace approx {

// It has the members of cuda::AnyIntegerAdder, which is what the launch passes.
struct CompiledAdder {
  using Sum = int64_t;

  Accumulator accumulator;

  // A gate-level model would take long to compile if each of a thread's sums had a copy.
  __noinline__ static Sum call(int a, int b) { return c::adder::al_product(a, b); }

  __forceinline__ Sum operator()(Sum s, Sum p) const {
    const Sum mask = (Sum{1} << accumulator.bits) - 1;
    return (s & ~mask) + (p & ~mask) + call(static_cast<int>(s & mask), static_cast<int>(p & mask));
  }

  __forceinline__ Sum join(Sum total, Sum chunk) const { return total + chunk; }
};

}  // namespace approx
