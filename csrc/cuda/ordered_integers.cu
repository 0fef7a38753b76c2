// Chains (see ordered_chains.cuh) of 32-bit sums over an 8-bit table.
#include "cuda/ordered_chains.cuh"

namespace approx::cuda {
namespace {

// A table of up to four terms, whose product is one dp4a.
struct TermProduct {
  using Code = uint8_t;
  using Operand = int32_t;

  const FactorData* factors;

  template <int kRole>
  __device__ Operand terms(Code code) const {
    return __ldg(reinterpret_cast<const int32_t*>(factors->terms[kRole][0]) + code);
  }

  __device__ Operand decode_x(Code code) const { return terms<kX>(code); }
  __device__ Operand decode_w(Code code) const { return terms<kW>(code); }
  __device__ int32_t add_to(Operand x, Operand w, int32_t start) const {
    return __dp4a(x, w, start);
  }
};

// The same, with a part that depends on each operand alone.
struct OffsetTermProduct : TermProduct {
  struct alignas(8) Operand {
    int32_t terms;
    uint32_t offset;
  };

  template <int kRole>
  __device__ Operand decode(Code code) const {
    return {terms<kRole>(code), static_cast<uint32_t>(__ldg(factors->offsets[kRole] + code))};
  }

  __device__ Operand decode_x(Code code) const { return decode<kX>(code); }
  __device__ Operand decode_w(Code code) const { return decode<kW>(code); }
  __device__ int32_t add_to(Operand x, Operand w, int32_t start) const {
    return __dp4a(x.terms, w.terms, static_cast<int32_t>(x.offset + w.offset + start));
  }
};

// A table of one plane. Its operands are offsets in bytes.
struct PlaneOperands {
  using Code = uint8_t;
  using Operand = uint32_t;

  int32_t base;

  __device__ Operand decode_x(Code code) const { return code * kCodes * 2; }
  __device__ Operand decode_w(Code code) const { return code * 2; }
};

struct GlobalPlaneProduct : PlaneOperands {
  const char* plane;

  __device__ int32_t add_to(Operand x, Operand w, int32_t start) const {
    return start + base + __ldg(reinterpret_cast<const uint16_t*>(plane + (x + w)));
  }
};

struct SharedPlaneProduct : PlaneOperands {
  const char* plane;

  __device__ void share_table() const {
#pragma unroll 8
    for (int i = threadIdx.x; i < table_bytes(2) / 16; i += kOrderedThreads) {
      chained_table[i] = __ldg(reinterpret_cast<const uint4*>(plane) + i);
    }
  }

  __device__ int32_t add_to(Operand x, Operand w, int32_t start) const {
    const char* shared = reinterpret_cast<const char*>(chained_table);
    return start + base + *reinterpret_cast<const uint16_t*>(shared + (x + w));
  }
};

struct PlainChain {
  using Sum = int32_t;

  __device__ Sum start() const { return 0; }
  __device__ Sum finish(Sum state) const { return state; }
};

// Held as its distance from the lowest value, a sum saturates both ways in one instruction.
struct SaturatingChain : PlainChain {
  int32_t low, span;

  __device__ Sum start() const { return -low; }
  __device__ Sum step(Sum state, const auto& product) const {
    return __vimin_s32_relu(product(state), span);
  }
  __device__ Sum finish(Sum state) const { return state + low; }
};

// It is enough to wrap each chunk at its end.
struct WrappingChain : PlainChain {
  int32_t low, mask;

  __device__ Sum step(Sum state, const auto& product) const { return product(state); }
  __device__ Sum finish(Sum state) const {
    return static_cast<Sum>((static_cast<uint32_t>(state) - low) & mask) + low;
  }
};

// LowerOrAdder in three instructions. Adding `top` to the product is free, and flips that bit.
struct LowerOrChain : PlainChain {
  int32_t top, mask;

  __device__ Sum step(Sum state, const auto& product) const {
    const int32_t raised = product(top);
    return state + raised - ((state & (raised ^ top) & mask) ^ top);
  }
};

struct TableChain : PlainChain {
  const int16_t* errors;

  // Many multipliers give products whose low bits are zero. So that those still spread over the
  // banks, all bits of an index choose its bank.
  __device__ static int16_t& entry(uint32_t index) {
    return reinterpret_cast<int16_t*>(chained_table)[index ^ index >> 5 ^ index >> 10];
  }

  __device__ void share_table() const {
#pragma unroll 4
    for (int i = 8 * threadIdx.x; i < kAdderEntries; i += 8 * kOrderedThreads) {
      const auto eight = Packed<int16_t>::load(errors + i);
#pragma unroll
      for (int j = 0; j < 8; ++j) entry(i + j) = eight[j];
    }
  }

  __device__ Sum step(Sum state, const auto& product) const {
    const int32_t p = product(0);
    return state + p + entry(__byte_perm(p, state, 0x0040) & 0xffff);
  }
};

template <class Functor>
void chain(const Problem& p, const Functor& functor) {
  const Accumulator& accumulator = p.accumulator;
  const auto run = [&](const auto& adder) { launch_chained(p, Dtype::Int8, functor, adder); };
  if (accumulator.kind == AdderKind::Table) return run(TableChain{{}, accumulator.errors});
  if (accumulator.kind == AdderKind::LowerOr) {
    const LowerOrAdder<int32_t> adder(accumulator);
    return run(LowerOrChain{{}, adder.top, adder.mask});
  }
  const WrappingAdder<int32_t> range(accumulator);
  if (accumulator.kind == AdderKind::Wrap) return run(WrappingChain{{}, range.low, range.mask});
  run(SaturatingChain{{}, range.low, range.mask});
}

}  // namespace

void chain_integers(const Problem& p, const Multiplier& multiplier,
                    const OrderedSettings& settings) {
  using enum OrderedSettings::Path;
  const TableSpec& spec = multiplier.spec.table;
  const TableData& table = multiplier.table();
  if (settings.path == Terms) {
    const TermProduct terms{&table.factors};
    const bool has_offsets = spec.factors.has_x_offset || spec.factors.has_w_offset;
    return has_offsets ? chain(p, OffsetTermProduct{terms}) : chain(p, terms);
  }
  const PlaneOperands operands{static_cast<int32_t>(spec.base)};
  const auto* plane = reinterpret_cast<const char*>(table.planes[kX][0]);
  if (settings.path == SharedPlane) return chain(p, SharedPlaneProduct{operands, plane});
  chain(p, GlobalPlaneProduct{operands, plane});
}

}  // namespace approx::cuda
