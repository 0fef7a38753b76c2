"""Each accumulator as a plain loop in PyTorch, for the reference."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from approx_linear.arithmetic.accumulator import Accumulator
from approx_linear.arithmetic.adder import Adder

Step = Callable[[Tensor, Tensor], Tensor]

# A float sum of integers that reaches this counts as infinite, since int64 must hold it.
_LARGEST_INTEGER = 2.0**61
_FLOAT32 = Accumulator("float:format=float32")


def accumulate(products: Tensor, accumulator: Accumulator | None, signed: bool) -> Tensor:
    """The sums of products[..., K], taken from first to last.

    They are float32 if the accumulator is a float, and otherwise have the products' dtype.
    """
    is_float = products.is_floating_point()
    if accumulator is None or not accumulator._is_modelled(is_float):
        return products.sum(-1)
    if not is_float and accumulator.family != "float":
        return _in_order(products, accumulator, integer_step(accumulator, signed), torch.add)

    def limited(sums: Tensor) -> Tensor:
        return sums if is_float else sums.where(sums.abs() < _LARGEST_INTEGER, sums * math.inf)

    return _in_order(
        products.float().double() if is_float else products.double(),
        accumulator,
        lambda s, p: limited(_rounded_sum(accumulator, s, p)),
        lambda total, s: limited((total.float() + s.float()).double()),
    ).float()


def as_integers(sums: Tensor) -> Tensor:
    """In int64, whose greatest value stands for Inf, its negative for -Inf, its least for NaN."""
    if not sums.is_floating_point():
        return sums
    limits = torch.iinfo(torch.int64)
    whole = sums.nan_to_num(0, 0, 0).long().masked_fill_(sums.isnan(), limits.min)
    return whole.masked_fill_(sums.isposinf(), limits.max).masked_fill_(
        sums.isneginf(), -limits.max
    )


def with_overflows(values: Tensor, raw: Tensor) -> Tensor:
    """The values as float32, but Inf or NaN wherever `as_integers` has left one in `raw`."""
    limits = torch.iinfo(torch.int64)
    found = values.float().where(raw.abs() != limits.max, raw.float() * math.inf)
    return found.masked_fill_(raw == limits.min, torch.nan)


def fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a * b + c` of float32 tensors, rounded once. float64 holds the product exactly."""
    return _rounded_sum(_FLOAT32, c.double(), a.double() * b.double()).float()


def sum_range(bits: int, signed: bool) -> tuple[int, int]:
    """The least and greatest value of a wrapping or saturating sum. None reaches 2^61."""
    bits = min(bits, 62)
    least = -(1 << bits - 1) if signed else 0
    return least, least + (1 << bits) - 1


def integer_step(accumulator: Accumulator, signed: bool) -> Step:
    if isinstance(accumulator, Adder):
        return accumulator._step
    if accumulator.low is not None:
        return partial(_lower_or, accumulator.low)
    assert accumulator.bits is not None
    least, greatest = sum_range(accumulator.bits, signed)
    if accumulator.family == "saturate":
        return lambda s, p: (s + p).clamp(least, greatest)
    return lambda s, p: (s + p - least) % (greatest - least + 1) + least


def _in_order(products: Tensor, accumulator: Accumulator, step: Step, join: Step) -> Tensor:
    total = products.new_zeros(products.shape[:-1])
    for chunk in products.split(accumulator.chunk or max(products.shape[-1], 1), dim=-1):
        terms = pad(chunk, (0, -chunk.shape[-1] % accumulator.tree))
        for _ in range(accumulator.tree.bit_length() - 1):
            terms = step(terms[..., 0::2], terms[..., 1::2])
        s = torch.zeros_like(total)
        for p in terms.unbind(-1):
            s = step(s, p)
        total = join(total, s)
    return total


def _lower_or(low: int, s: Tensor, p: Tensor) -> Tensor:
    carry = (s & p) >> low - 1 & 1
    return ((s >> low) + (p >> low) + carry) * (1 << low) + ((s | p) & (1 << low) - 1)


def _rounded_sum(accumulator: Accumulator, s: Tensor, p: Tensor) -> Tensor:
    """s + p rounded once to the accumulator's format, on float64 tensors."""
    exponent, mantissa = accumulator.exponent or 8, accumulator.mantissa or 23
    bias, exact = (1 << exponent - 1) - 1, s + p
    # Where even float64 has rounded (Knuth's TwoSum), an odd neighbour stands for the exact sum.
    share = exact - s
    lost = (s - (exact - share)) + (p - share)
    is_even = exact.view(torch.int64) & 1 == 0
    odd = exact.where(~is_even | (lost == 0), exact.nextafter(lost * math.inf))

    power = (odd.frexp().exponent.long() - 1).clamp(min=1 - bias) - mantissa
    quantum = ((power + 1023) << 52).view(torch.float64)
    whole = {"nearest": torch.round, "zero": torch.trunc, "down": torch.floor}[accumulator.rounding]
    rounded, largest = whole(odd / quantum) * quantum, (2 - 2.0**-mantissa) * 2.0**bias
    if accumulator.rounding != "nearest":
        rounded = rounded.clamp(-largest if accumulator.rounding == "zero" else None, largest)
    return rounded.where(rounded.abs() <= largest, rounded * math.inf).where(
        exact.isfinite(), exact
    )
