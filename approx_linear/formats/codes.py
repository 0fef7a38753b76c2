"""Integer operands: their widths, signs and ranges, and the order in which a table lists them."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

MIN_BITS = 2
MAX_BITS = 16
MAX_TABLE_BITS = 24
"""The most that the widths of a table's two operands add up to."""

Signs: TypeAlias = tuple[bool, bool]
"""Whether the activation is signed, and whether the weight is."""

_SAMPLE_SIZE = 1 << 20


def check_bits(bits: object) -> tuple[int, int]:
    """The widths of activation and weight, given as one number or as a pair."""
    pair = tuple(bits) if isinstance(bits, tuple | list) else (bits, bits)
    if len(pair) != 2 or not all(isinstance(width, int | np.integer) for width in pair):
        raise TypeError(f"bits is {bits!r}; pass an integer, or (activation bits, weight bits)")
    x_bits, w_bits = map(int, pair)
    if not (MIN_BITS <= x_bits <= MAX_BITS and MIN_BITS <= w_bits <= MAX_BITS):
        raise ValueError(f"bits is {bits!r}; choose widths from {MIN_BITS} to {MAX_BITS}")
    return x_bits, w_bits


def check_table_bits(bits: tuple[int, int]) -> None:
    if sum(bits) > MAX_TABLE_BITS:
        raise ValueError(
            f"a table of {bits[0]} x {bits[1]} bits is too large: the widths may add up to "
            f"{MAX_TABLE_BITS}, as in 12 x 12. A wider multiplier is a built-in or a C model"
        )


def is_wide(bits: tuple[int, int]) -> bool:
    """Whether the kernels read both operands' codes as int16 bit patterns, and not as bytes."""
    return max(bits) > 8


def check_signs(signed: object) -> Signs:
    """The signs of activation and weight, given as one flag or as a pair."""
    pair = tuple(signed) if isinstance(signed, tuple | list) else (signed, signed)
    if len(pair) != 2 or not all(isinstance(flag, bool | np.bool_) for flag in pair):
        raise TypeError(
            f"signed is {signed!r}; pass True or False, or a pair of them for activation and weight"
        )
    return bool(pair[0]), bool(pair[1])


def signed_argument(signs: Signs) -> bool | Signs:
    """The shortest `signed=` that gives these signs. It is also how files store them."""
    return signs[0] if signs[0] == signs[1] else signs


def describe_operands(bits: tuple[int, int], signs: Signs) -> str:
    """Such as "signed 8x4", or "unsigned x signed 8x8"."""
    words = dict.fromkeys("signed" if signed else "unsigned" for signed in signs)
    return f"{' x '.join(words)} {bits[0]}x{bits[1]}"


def code_range(bits: int, signed: bool) -> tuple[int, int]:
    """The least and the greatest code."""
    least = -(1 << (bits - 1)) if signed else 0
    return least, least + (1 << bits) - 1


def all_codes(bits: int, signed: bool) -> NDArray[np.int64]:
    """Every code, in the order of its bit pattern: a signed width ends with -1."""
    patterns = np.arange(1 << bits, dtype=np.int64)
    return patterns - ((patterns >> (bits - 1)) << bits) if signed else patterns


def all_pairs(
    bits: tuple[int, int], signed: bool | Signs
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The activation and the weight of every cell of a table."""
    x, w = np.meshgrid(*map(all_codes, bits, check_signs(signed)), indexing="ij")
    return x, w


def sample_pairs(
    bits: tuple[int, int], signed: bool | Signs
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Uniform pairs of codes, the same in every process and with every NumPy."""
    generator = np.random.RandomState(0)
    ranges = map(code_range, bits, check_signs(signed))
    x, w = (generator.randint(low, high + 1, _SAMPLE_SIZE, np.int64) for low, high in ranges)
    return x, w


def edge_case_codes(bits: int, signed: bool, count: int) -> NDArray[np.int64]:
    """Up to `count` codes: 1, 0 and the ends of the range, those at powers of two, then any."""
    least, greatest = code_range(bits, signed)
    edges = [1, 0, -1, least, greatest]
    edges += (s * ((1 << bit) + d) for d in (0, -1, 1) for bit in range(bits) for s in (1, -1))
    others = least + np.random.RandomState(0).permutation(1 << bits)[:count]
    codes = dict.fromkeys(c for c in (*edges, *others.tolist()) if least <= c <= greatest)
    return np.array(list(codes)[:count], np.int64)
