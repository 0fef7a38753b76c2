"""ApproxTrain's tables of mantissas: one byte for each pair, and no header."""

import math

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.records import Mantissas

FORMAT = "float32"
"""ApproxTrain cuts float32 mantissas to the table's width. Any shorter format would round them."""

MOST_BITS = 7
_CARRY = 1 << MOST_BITS
_NEAR = 0.1  # Mean relative error beyond that of truncation. Mitchell's is 0.04, and noise's 0.4.


def is_mantissa_table(data: bytes) -> bool:
    """Whether the bytes, read in this way, lie near the exact products of the mantissas.

    Four bytes are too few for any other table, so they may lie as far off as they like.
    """
    side = math.isqrt(len(data))
    if side * side != len(data) or side.bit_count() != 1 or not 2 <= side <= _CARRY:
        return False
    carry, mantissa = np.divmod(np.frombuffer(data, np.uint8).reshape(side, side), _CARRY)
    operands = 1 + np.arange(side) / side
    ratios = (1 + mantissa / side) * (1 + carry) / np.outer(operands, operands)
    is_near = side == 2 or np.abs(ratios - 1).mean() < _NEAR + 0.5 / side
    return bool(mantissa.max() < side and is_near)


def read(data: bytes) -> Mantissas:
    side = math.isqrt(len(data))
    if side * side != len(data):
        raise ValueError(
            f"the file has {len(data):,} bytes, but a table of mantissas has one for each pair, "
            f"{_CARRY**2:,} at {MOST_BITS} bits; leave format out for any other file"
        )
    return Mantissas(np.frombuffer(data, np.uint8).reshape(side, side))


def write(products: NDArray[np.float32]) -> bytes:
    """`products` is [x, w] over every significand from 1 up to 2, ascending."""
    side = len(products)
    carry = products >= 2
    mantissa = (products / (1 + carry) - 1) * side
    if not np.isin(mantissa, np.arange(side)).all():
        raise ValueError(
            "ApproxTrain's layout holds products from 1 up to 4 with as many bits of mantissa as "
            "the operands have, and this multiplier gives others"
        )
    return bytes((carry * _CARRY + mantissa).astype(np.uint8))
