"""The bits that a layer's running sums need, and how often an accumulator overflows on them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.analysis.codes import Codes, as_operand
from approx_linear.arithmetic import Accumulator, AccumulatorLike
from approx_linear.arithmetic.adder import accumulator_of
from approx_linear.functional import int_linear
from approx_linear.multipliers import Multiplier

_MOST_PRODUCT_BITS = 33


class Sums(NamedTuple):
    """What became of one layer's sums."""

    outputs: int
    bits: int | None
    """The fewest with which a saturating sum changes no output. None if an unsigned multiplier
    takes a sum below zero."""
    overflows: Mapping[str, int]
    """For each accumulator's text, the outputs that it changes."""

    def __add__(self, other: "Sums") -> "Sums":  # type: ignore[override]
        bits = None if self.bits is None or other.bits is None else max(self.bits, other.bits)
        overflows = {key: count + other.overflows[key] for key, count in self.overflows.items()}
        return Sums(self.outputs + other.outputs, bits, overflows)


def overflowing(given: AccumulatorLike | Iterable[AccumulatorLike]) -> list[Accumulator]:
    """Accumulators whose overflows can be counted."""
    many = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = []
    for value in many:
        accumulator = accumulator_of(value)
        if accumulator is None or accumulator.family not in ("wrap", "saturate"):
            raise ValueError(
                f"the accumulator '{value}' has no width to overflow; pass 'wrap:bits=B' or "
                "'saturate:bits=B'"
            )
        found.append(accumulator)
    return found


def measure(
    codes: Codes,
    m: Multiplier,
    own: Accumulator | None,
    accumulators: Iterable[Accumulator],
    so_far: Sums | None,
) -> Sums:
    """The sums of one contraction. The width is for the chunks, tree and order of `own`."""
    if own is not None and own.family in ("wrap", "saturate"):
        accumulators = [*accumulators, own]
    named = {key_of(accumulator): accumulator for accumulator in accumulators}
    schedule = {key: getattr(own, key, None) for key in ("chunk", "tree", "order")}
    w, bits = as_operand(codes.w, m, 1), 2 if so_far is None else so_far.bits
    outputs, overflows = 0, dict.fromkeys(named, 0)

    def sums(x: Tensor, accumulator: Accumulator | None) -> Tensor:
        rows, columns = codes.in_order(x, accumulator), codes.in_order(w, accumulator)
        return int_linear(rows, columns, m, out_dtype=torch.int64, accumulator=accumulator)

    for part in codes.x_parts():
        x = as_operand(part, m, 0)
        exact = sums(x, None)
        outputs += exact.numel()
        for key, accumulator in named.items():
            overflows[key] += int((sums(x, accumulator) != exact).sum())
        if bits is not None and schedule["chunk"] is None:  # The register must hold the result.
            bits = max(bits, int(exact.maximum(~exact).max()).bit_length() + m.signed)
        while bits is not None:  # Only the rows that have overflowed try the next width.
            saturated = sums(x, Accumulator("saturate", bits=bits, **schedule))
            if not (rows := (saturated != exact).any(2).any(0)).any():
                break
            is_hopeless = bits > _MOST_PRODUCT_BITS + x.shape[2].bit_length()
            x, exact, bits = x[:, rows], exact[:, rows], None if is_hopeless else bits + 1
    return Sums(outputs, bits, overflows)


def key_of(accumulator: Accumulator) -> str:
    """Its text without costs."""
    return accumulator._identity()
