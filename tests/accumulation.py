"""Each accumulator on Python's own numbers, and adder circuits to load."""

import functools
import math
from fractions import Fraction

import approx_linear as al

# It errs in the low bits, treats its two operands differently, and makes 1 of 0 + 0.
_LOPSIDED = """
unsigned lopsided(unsigned a, unsigned b) {{
  return (((a & {high}) + (b & {high}) + ((a & 2) << 1)) | (b & 2) | 1);
}}
"""


def lopsided_sum(bits, a, b):
    high = (1 << bits) - 4
    return ((a & high) + (b & high) + ((a & 2) << 1)) | (b & 2) | 1


def lopsided_source(bits):
    return _LOPSIDED.format(high=(1 << bits) - 4)


@functools.cache
def lopsided(bits):
    return al.load_adder(lopsided_source(bits), bits=bits)


def rounded(value, exponent, mantissa, rounding):
    """A Fraction in an IEEE-style format, as a float."""
    bias = 2 ** (exponent - 1) - 1
    power = 1 - bias
    while Fraction(2) ** (power + 1) <= abs(value):
        power += 1
    quantum = Fraction(2) ** (power - mantissa)
    whole = {"nearest": round, "zero": math.trunc, "down": math.floor}[rounding]
    result, largest = whole(value / quantum) * quantum, (2 - 2.0**-mantissa) * 2.0**bias
    if abs(result) <= largest:
        return float(result)
    is_kept = rounding == "zero" or (rounding == "down" and value > 0)
    return math.copysign(largest if is_kept else math.inf, result)


def float_step(s, p, *format):
    if not (math.isfinite(s) and math.isfinite(p)):
        return s + p
    return rounded(Fraction(s) + Fraction(p), *format)


def step(accumulator, signed, s, p):
    """As docs/accumulators.md states it. A circuit must be `lopsided`."""
    a = accumulator
    if a.family in ("float", "exact"):
        return float_step(s, p, a.exponent or 8, a.mantissa or 23, a.rounding)
    if a.family == "loa":
        carry = s >> a.low - 1 & p >> a.low - 1 & 1
        return ((s >> a.low) + (p >> a.low) + carry << a.low) | (s | p) % 2**a.low
    if a.family == "adder":
        low = lopsided_sum(a.bits, s % 2**a.bits, p % 2**a.bits)
        return ((s >> a.bits) + (p >> a.bits) << a.bits) + low
    least = -(2 ** (a.bits - 1)) if signed else 0
    if a.family == "wrap":
        return (s + p - least) % 2**a.bits + least
    return min(max(s + p, least), least + 2**a.bits - 1)


def plain_sum(products, accumulator, signed):
    add = functools.partial(step, accumulator, signed)
    total, chunk, tree = 0, accumulator.chunk or len(products), accumulator.tree
    for start in range(0, len(products), chunk):
        own, s = products[start : start + chunk], 0
        for first in range(0, len(own), tree):
            level = (own[first : first + tree] + [0] * tree)[:tree]
            while len(level) > 1:
                level = [add(a, b) for a, b in zip(level[::2], level[1::2], strict=True)]
            s = add(s, level[0])
        is_float = accumulator.family in ("float", "exact")
        total = float_step(total, s, 8, 23, "nearest") if is_float else total + s
    return total
