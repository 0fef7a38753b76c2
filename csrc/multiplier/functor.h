// Multipliers that have no 8-bit table run as functors. One definition serves every kernel, on both
// devices: cuda/function_kernels.cuh and cpu/function_loops.h instantiate it.
//
// A functor is trivially copyable, and has:
//
//   Code      what the encode pass writes: uint16_t, the bit pattern of an int16 or a uint16, or
//             float, a value that is already rounded to the multiplier's format
//   Sum       int64_t or float, to match
//   Operand   a decoded code: 4 bytes, or a struct of two fields of 4 bytes
//
//   Operand decode_x(Code) const       work on one operand alone, which a tile does only once
//   Operand decode_w(Code) const
//   Sum operator()(Operand x, Operand w) const
//
// It sees only codes that the operands hold. The GPU's tiled kernel also uses these, if present:
//
//   const uint8_t* table               is copied to shared memory
//   static constexpr int kTableBytes   its size, up to 16 KiB
//
//   static bool in_fast_range(Code)          while all codes so far are, add_fast stands in for the
//   sum Sum add_fast(Operand x, Operand w, Sum sum) const
#pragma once

#include "core/quantiser.h"

namespace approx {

// The base of a functor on integer operands, which it takes as values, not bit patterns.
struct IntegerOperands {
  using Code = uint16_t;
  using Sum = int64_t;
  using Operand = int32_t;

  int32_t x_sign_bit, w_sign_bit;

  AL_HOST_DEVICE IntegerOperands(CodeFormat x, CodeFormat w)
      : x_sign_bit(x.is_signed ? 0x8000 : 0), w_sign_bit(w.is_signed ? 0x8000 : 0) {}

  AL_HOST_DEVICE Operand decode_x(Code code) const { return (code ^ x_sign_bit) - x_sign_bit; }
  AL_HOST_DEVICE Operand decode_w(Code code) const { return (code ^ w_sign_bit) - w_sign_bit; }
};

// The base of a functor on floats that has nothing to decode.
struct FloatOperands {
  using Code = float;
  using Sum = float;
  using Operand = float;

  AL_HOST_DEVICE Operand decode_x(Code code) const { return code; }
  AL_HOST_DEVICE Operand decode_w(Code code) const { return code; }
};

template <class Functor>
AL_HOST_DEVICE typename Functor::Sum multiply_codes(const Functor& functor,
                                                    typename Functor::Code x,
                                                    typename Functor::Code w) {
  return functor(functor.decode_x(x), functor.decode_w(w));
}

}  // namespace approx
