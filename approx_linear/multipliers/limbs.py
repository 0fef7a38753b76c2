"""Cuts a wide multiplier's integer factors into int8 limbs. docs/factoriser.md has the method."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from approx_linear import _C

Integers: TypeAlias = NDArray[np.int64]

MOST_TERMS, _MOST_RUNS, _MOST_SHIFT = _C.LIMB_LIMITS

# Beside a term, what a further run costs on a GPU.
_RUN_COST = 0.3


class Factors(NamedTuple):
    """products = x.T @ w + x_offset[:, None] + w_offset, with codes in order of bit pattern."""

    x: Integers
    w: Integers
    x_offset: Integers
    w_offset: Integers


class Limbs(NamedTuple):
    """Factors in int8, whose term t weighs 2^shifts[t]. The shifts ascend."""

    x: NDArray[np.int8]
    w: NDArray[np.int8]
    x_offset: Integers
    w_offset: Integers
    shifts: Integers

    @property
    def cost(self) -> float:
        return len(self.shifts) + _RUN_COST * len(set(self.shifts))

    def pack(self, spec: str) -> tuple[NDArray[np.uint8], str]:
        """The bytes to append to the multiplier's data, and the spec of the whole."""
        offsets = self.x_offset, self.w_offset
        return _C.pack_limbs(spec, self.shifts.tolist(), (self.x, self.w), offsets)


class _Digit(NamedTuple):
    values: Integers
    place: int
    room: int
    """How far the values can be shifted left and still fit int8."""


def split(factors: Factors) -> Limbs | None:
    """The same products in limbs, or None if that takes more terms or runs than kernels allow."""
    for step in (1, 4, 8):
        if limbs := _split(factors, step):
            return limbs
    return None


def _split(factors: Factors, step: int) -> Limbs | None:
    """Moves only multiples of `step` from a factor to its shift, so a larger step saves runs."""
    x_offset, w_offset = factors.x_offset.copy(), factors.w_offset.copy()
    pairs: list[tuple[_Digit, _Digit, int]] = []
    for whole_x, whole_w in zip(factors.x, factors.w, strict=True):
        if not (whole_x.any() and whole_w.any()):
            continue
        x, w, shift = _balance(whole_x, whole_w, step)
        x_centre, w_centre = _centre(x), _centre(w)
        x_offset += w_centre * x << shift
        w_offset += x_centre * (w - w_centre) << shift
        w_digits = list(_digits(w - w_centre))
        pairs += (
            (a, b, shift + a.place + b.place) for a in _digits(x - x_centre) for b in w_digits
        )
        if len(pairs) > MOST_TERMS:
            return None

    # A term may join a run of a lesser shift by growing into its room. Taking the terms in order
    # of shift, and opening a run only when the latest is out of reach, gives the fewest runs.
    pairs.sort(key=lambda pair: pair[2])
    count = max(len(pairs), 1)
    xs, ws = (np.zeros((count, len(offset)), np.int8) for offset in (x_offset, w_offset))
    shifts, run = np.zeros(count, np.int64), None
    for term, (a, b, shift) in enumerate(pairs):
        if run is None or shift - run > a.room + b.room:
            run = min(shift, _MOST_SHIFT)
        on_x = min(shift - run, a.room)
        if shift - run - on_x > b.room:
            return None
        xs[term], ws[term], shifts[term] = a.values << on_x, b.values << shift - run - on_x, run
    return Limbs(xs, ws, x_offset, w_offset, shifts) if len(set(shifts)) <= _MOST_RUNS else None


def _balance(x: Integers, w: Integers, step: int) -> tuple[Integers, Integers, int]:
    """The same outer product as two sides and a shift, with as few pairs of bytes as can be."""
    x_divisor, w_divisor = int(np.gcd.reduce(x)), int(np.gcd.reduce(w))
    x, w, scale = x // x_divisor, w // w_divisor, x_divisor * w_divisor
    shift = ((scale & -scale).bit_length() - 1) // step * step
    scale >>= shift
    x_span, w_span = int(np.ptp(x)), int(np.ptp(w))
    powers = [1 << k for k in range(step) if scale % (1 << k) == 0]
    share = min(
        (*powers, *(scale // power for power in powers)),
        key=lambda share: _bytes(x_span * share) * _bytes(w_span * scale // share),
    )
    return x * share, w * (scale // share), shift


def _bytes(span: int) -> int:
    return max(-(-span.bit_length() // 8), 1)


def _centre(values: Integers) -> int:
    """What to subtract so that the values take the fewest digits. Zero, if that does as well."""
    low, high = int(values.min()), int(values.max())
    ones = (256 ** _bytes(high - low) - 1) // 255
    return 0 if -128 * ones <= low and high <= 127 * ones else low + 128 * ones


def _digits(values: Integers) -> Iterator[_Digit]:
    """In base 256, each from -128 to 127."""
    place = 0
    while values.any():
        digit = (values + 128 & 255) - 128
        if digit.any():
            yield _Digit(digit, place, 7 - int(max(digit.max(), ~digit.min())).bit_length())
        values, place = values - digit >> 8, place + 8
