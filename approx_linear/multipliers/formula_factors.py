"""The factors of the wide built-ins, which follow from their formulas and need no proof."""

from itertools import product
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from approx_linear import _C
from approx_linear.formats.codes import Signs, all_codes
from approx_linear.multipliers.limbs import Factors, Integers

Masks: TypeAlias = list[tuple[int, int]]
"""Sets of bits of x and of w, where each bit of the one meets each bit of the other."""


def formula_factors(
    formula: _C.Formula, kind: str, bits: tuple[int, int], signs: Signs
) -> Factors | None:
    """None for a formula that has no short ones."""
    x, w = map(all_codes, bits, signs)
    if kind == "drum":
        terms = [(formula(x, 1), formula(1, w))]
    elif kind == "kulkarni":
        # An operand's product with 3 falls short by twice its digits that are 3.
        terms = [(x, w), (formula(x, 3) - 3 * x, (3 * w - formula(3, w)) // 2)]
    elif kind in ("array", "swapped_array"):
        # An array sums some of the products of one bit of each operand.
        x_bits, w_bits = x[1 << np.arange(bits[0])], w[1 << np.arange(bits[1])]
        masks = _rectangles(formula(x_bits[:, None], w_bits) != 0)
        terms = [(x[np.arange(len(x)) & a], w[np.arange(len(w)) & b]) for a, b in masks]
    else:
        return None
    xs: Integers = np.array([term[0] for term in terms], np.int64).reshape(-1, len(x))
    ws: Integers = np.array([term[1] for term in terms], np.int64).reshape(-1, len(w))
    return Factors(xs, ws, np.zeros_like(x), np.zeros_like(w))


def _rectangles(kept: NDArray[np.bool_]) -> Masks:
    """Covers the kept [bit of x, bit of w], at the least cost in bytes."""
    x_bits, w_bits = kept.shape
    by_w = [sum(1 << i for i in range(x_bits) if kept[i, j]) for j in range(w_bits)]

    def cut_at(x_cut: int, w_cut: int) -> Masks:
        masks: Masks = []
        for x_part, w_part in product(_parts(x_cut, x_bits), _parts(w_cut, w_bits)):
            alike: dict[int, int] = {}
            for j, partners in enumerate(by_w):
                if w_part >> j & 1 and partners & x_part:
                    alike[partners & x_part] = alike.get(partners & x_part, 0) | 1 << j
            masks += alike.items()
        return masks

    def byte_products(masks: Masks) -> int:
        return sum(_bytes(a) * _bytes(b) for a, b in masks)

    # Of equals the first wins: no cut, which needs offsets least often.
    return min((cut_at(*cuts) for cuts in product(range(x_bits), range(w_bits))), key=byte_products)


def _parts(cut: int, bits: int) -> tuple[int, int]:
    return (1 << cut) - 1, (1 << bits) - (1 << cut)


def _bytes(mask: int) -> int:
    return -(-(mask // (mask & -mask)).bit_length() // 8)
