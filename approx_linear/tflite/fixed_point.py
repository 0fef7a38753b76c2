"""TFLite's fixed-point arithmetic, on int64 tensors that hold int32 values.

Qm is an int32 with m integer bits, and so 31 - m fraction bits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

INT32_MAX = 2**31 - 1
EXP_INTEGER_BITS = 5
"""Of the argument of `exp_of_negative`."""


class Target(NamedTuple):
    """An output's zero point, and the codes between which its fused activation clamps it."""

    zero_point: int
    low: int = -128
    high: int = 127

    def codes(self, steps: Tensor) -> Tensor:
        """The int8 codes of values in units of the output's scale, which it overwrites."""
        return steps.add_(self.zero_point).clamp_(self.low, self.high).to(torch.int8)


def split_factor(factor: float) -> tuple[int, int]:
    """A real factor as a Q0 mantissa and an exponent of two."""
    fraction, exponent = math.frexp(factor)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    if mantissa == 2**31:
        mantissa, exponent = mantissa // 2, exponent + 1
    return (0, 0) if exponent < -31 else (mantissa, exponent)


def high_product(a: Tensor, b: Tensor | int) -> Tensor:
    """Qm times Qn as Q(m + n), with ties rounded up."""
    return (a * b).add_(1 << 30).bitwise_right_shift_(31)


def rounding_shift(values: Tensor, bits: Tensor | int) -> Tensor:
    """Divides by a power of two, with ties rounded away from zero."""
    half = (1 << bits) >> 1
    return values.abs().add_(half).bitwise_right_shift_(bits).mul_(values.sign())


def rescale(values: Tensor, mantissa: Tensor | int, exponent: Tensor | int) -> Tensor:
    """Multiplies by a split factor, in place: `high_product`, then `rounding_shift`."""
    left = exponent * (exponent > 0)
    right = left - exponent
    limit = INT32_MAX >> left  # Beyond it TFLite overflows, which exact products never make it do.
    values.clamp_(-limit, limit).mul_(mantissa << left).add_(1 << 30)  # type: ignore[arg-type]
    # The two shifts are one. Before the second, a negative value loses 1, so that ties go down.
    values += (values >> 63).bitwise_and_((right > 0) * -(1 << 31))
    return values.add_((1 << right) >> 1 << 31).bitwise_right_shift_(31 + right)


def exp_of_negative(values: Tensor) -> Tensor:
    """From Q5 to Q0: a Taylor series over the last quarter, times a constant for each bit above."""
    fraction_bits = 31 - EXP_INTEGER_BITS
    quarter = 1 << (fraction_bits - 2)
    rest = values % quarter - quarter
    x = (rest << EXP_INTEGER_BITS) + _fixed(1 / 8)  # The series is centred on -1/8.
    square = high_product(x, x)
    cubic = high_product(square, x) + rounding_shift(high_product(square, square), 2)
    series = x + rounding_shift(high_product(cubic, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-1 / 8))
    result = centre + high_product(series, centre)
    for power in range(-2, EXP_INTEGER_BITS):
        is_set = ((rest - values) >> (fraction_bits + power)) % 2 == 1
        result = high_product(result, _fixed(math.exp(-(2.0**power)))).where(is_set, result)
    return result.where(values != 0, INT32_MAX)


def reciprocal(values: Tensor) -> Tensor:
    """From [1, 2), with 31 fraction bits, to Q0: three Newton steps in Q2 on half the value."""
    half = values >> 1
    estimate = _fixed(48 / 17, 2) + high_product(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        error = _fixed(1, 2) - high_product(half, estimate)
        estimate = estimate + (high_product(estimate, error) << 2)
    return (estimate << 1).clamp(max=INT32_MAX)


def _fixed(value: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(value, 31 - integer_bits))
