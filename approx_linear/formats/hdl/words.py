"""Yosys's cells of arithmetic on whole words, as gates.

Behavioural code computes on 32-bit integers whose bits are mostly constant. Yosys would build every
gate and then remove most, which takes it seconds for one divider; here they are never built.
"""

from collections.abc import Sequence
from typing import Any

from approx_linear.formats.hdl.gates import Gates, Net

Word = list[Net]
"""The least significant bit first."""

_BY_ZERO = (
    "it depends on a division by zero, which is taken to give what Yosys's divider does; give that "
    "case a value"
)


def compute(gates: Gates, cell: Any, inputs: Sequence[Net]) -> Word:
    """The output of a cell, given the bits of its ports A and B in one list."""
    cut, width = (len(cell["connections"][port]) for port in "AY")
    a, b = list(inputs[:cut]), list(inputs[cut:])
    a_signed, b_signed = (bool(int(cell["parameters"][f"{port}_SIGNED"], 2)) for port in "AB")
    if cell["type"] == "$pow":
        return _power(gates, _extended(a, width, a_signed), b, b_signed)
    signed = a_signed and b_signed
    size = max(len(a), len(b), width)
    quotient, rest = _divide(gates, _extended(a, size, signed), _extended(b, size, signed), signed)
    return (quotient if cell["type"] == "$div" else rest)[:width]


def _extended(word: Word, width: int, signed: bool) -> Word:
    return [*word, *[word[-1] if signed and word else "0"] * width][:width]


def _add(gates: Gates, a: Word, b: Word, carry: Net = "0") -> Word:
    """With the carry on top. It is a Brent-Kung adder, as Yosys would make it."""
    differ = list(map(gates.xor, a, b))
    generates, propagates = [carry, *map(gates.and_, a, b)], ["0", *differ]

    def combine(first: int, span: int) -> None:
        for i in range(first, len(generates), 2 * span):
            generates[i] = gates.or_(generates[i], gates.and_(propagates[i], generates[i - span]))
            propagates[i] = gates.and_(propagates[i], propagates[i - span])

    spans = [1 << level for level in range(len(a).bit_length())]
    for span in spans:
        combine(2 * span - 1, span)
    for span in reversed(spans):
        combine(3 * span - 1, span)
    return [*map(gates.xor, differ, generates), generates[-1]]


def _subtract(gates: Gates, a: Word, b: Word) -> Word:
    """The top bit says that a >= b."""
    return _add(gates, a, list(map(gates.not_, b)), "1")


def _divide(gates: Gates, a: Word, b: Word, signed: bool) -> tuple[Word, Word]:
    """The quotient, rounded towards zero, and the remainder."""
    a_sign, b_sign = (a[-1], b[-1]) if signed else ("0", "0")
    divisor = _trimmed(gates.negated(b, b_sign))
    quotient: Word = []
    rest: Word = ["0"] * len(divisor)
    for bit in reversed(gates.negated(a, a_sign)):
        *difference, fits = _subtract(gates, [bit, *rest], [*divisor, "0"])
        rest = [gates.mux(*pair, fits) for pair in zip([bit, *rest], difference[:-1], strict=False)]
        quotient.insert(0, fits)
    by_zero = _subtract(gates, ["0"] * len(divisor), divisor)[-1]
    rest = gates.negated(_extended(rest, len(a), False), a_sign)
    rest = [gates.mux(*pair, by_zero) for pair in zip(rest, a, strict=True)]
    quotient = gates.negated(quotient, gates.xor(a_sign, b_sign))

    def in_doubt(word: Word) -> Word:
        return [gates.xor(net, gates.and_(by_zero, gates.assumed(_BY_ZERO))) for net in word]

    return in_doubt(quotient), in_doubt(rest)


def _multiply(gates: Gates, a: Word, b: Word) -> Word:
    total: Word = ["0"] * len(a)
    for shift, bit in enumerate(b):
        if bit != "0":
            total = _add(gates, total, [*"0" * shift, *(gates.and_(n, bit) for n in a)][: len(a)])[
                :-1
            ]
    return total


def _power(gates: Gates, base: Word, exponent: Word, signed: bool) -> Word:
    """An even base to a negative power is 0."""
    negative = exponent[-1] if signed else "0"
    is_odd, result = base[0], _extended(["1"], len(base), False)
    for index, bit in enumerate(_trimmed(exponent)):
        base = _multiply(gates, base, base) if index else base
        times = _multiply(gates, result, base)
        result = [gates.mux(*pair, bit) for pair in zip(result, times, strict=True)]
    result = [gates.and_(net, gates.not_(negative)) for net in result]
    reason = "it raises an odd number to a negative power; write that as a division"
    return [gates.mux(net, gates.unknown(reason), gates.and_(negative, is_odd)) for net in result]


def _trimmed(word: Word) -> Word:
    return word[: max((i + 1 for i, net in enumerate(word) if net != "0"), default=0)]
