// The functor contract: how a kernel asks any multiplier for one scalar product. The reduce, direct
// and tiled kernels of both devices are templates over it.
//
// A functor is trivially copyable, and has:
//
//   Code      an element of an encoded operand: an integer's bit pattern (uint8_t or uint16_t), or
//             a float that is already rounded to the multiplier's format
//   Sum       the accumulator: int64_t, uint32_t where the sum is known to fit, float or double
//   Operand   a decoded code; the tiled kernels need 4 bytes, or two fields of 4 bytes each
//
//   Operand decode_x(Code) const       work on one operand alone, which a tile does only once
//   Operand decode_w(Code) const
//   Sum operator()(Operand x, Operand w) const
//
// The product may have a narrower type than Sum, if that type holds a sum of 16 products. A functor
// sees only codes that the operands hold, never padding channels.
//
// A GPU kernel may copy a functor's table to shared memory, if the functor has:
//
//   const Entry* table
//   static constexpr int kTableBytes   up to 16 KiB for the tiled kernel
//
// The GPU's tiled kernel calls add_fast in place of `sum + product` until it meets a code that is
// not in_fast_range, if the functor has:
//
//   static bool in_fast_range(Code)
//   Sum add_fast(Operand x, Operand w, Sum sum) const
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
AL_HOST_DEVICE auto multiply_codes(const Functor& functor, typename Functor::Code x,
                                   typename Functor::Code w) {
  return functor(functor.decode_x(x), functor.decode_w(w));
}

}  // namespace approx
