"""How often one layer's multiplier meets each code, and its error on just those products."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.analysis.codes import Codes
from approx_linear.arithmetic import Arithmetic, ArithmeticLike
from approx_linear.formats.codes import Signs, all_codes, code_range, describe_operands, is_wide
from approx_linear.multipliers import Metrics, Multiplier

_BINS_AT_ONCE = 1 << 22
_QUANTILES = 1024


class Errors(NamedTuple):
    """A multiplier on a grid of operands, each as float64 [x, w]."""

    error: Tensor
    exact: Tensor
    share: Tensor
    """The fraction of all products that falls on each cell."""


@dataclass(frozen=True, eq=False, repr=False)
class Histogram:
    """Counts of products, as int64 and indexed by bit pattern, like a table."""

    signed: bool
    """Whether either operand is."""
    x: Tensor
    """By activation code."""
    w: Tensor
    """By weight code."""
    pairs: Tensor | None
    """By both codes, as [x, w]. None above 8 bits."""
    _signs: Signs | None = None

    @property
    def signs(self) -> Signs:
        return self._signs or (self.signed, self.signed)

    @property
    def bits(self) -> tuple[int, int]:
        return len(self.x).bit_length() - 1, len(self.w).bit_length() - 1

    @property
    def macs(self) -> int:
        return int(self.x.sum())

    def metrics(self, multiplier: ArithmeticLike) -> Metrics:
        """The multiplier's error, with each pair of operands as likely as it was here."""
        error, exact, share = self._errors(Arithmetic(multiplier).effective_multiplier)
        size, relative = error.abs(), share * (exact != 0)
        mae = float((share * size).sum())
        largest = math.prod(max(map(abs, ends)) for ends in map(code_range, self.bits, self.signs))
        return Metrics(
            mae=mae,
            wce=float(size[share > 0].max()),
            ep=float(share[size != 0].sum()),
            mre=float((relative * size / exact.abs().clamp(min=1)).sum() / (relative.sum() or 1.0)),
            mse=float((share * size.square()).sum()),
            bias=float((share * error).sum()),
            nmed=mae / largest,
        )

    def _errors(self, m: Multiplier) -> Errors:
        """Without pairs, the operands count as independent, and stand in by their quantiles."""
        if m.is_float or (m.signs, m.bits) != (self.signs, self.bits):
            raise ValueError(
                f"{m!r} does not take these codes, which are {self._format()}; convert the model "
                "to that multiplier and measure its workload"
            )
        x, w = map(torch.from_numpy, map(all_codes, self.bits, self.signs))
        counts = self.pairs
        if counts is None:
            x, w = x[_quantiles(self.x)], w[_quantiles(self.w)]
            counts = x.new_ones(len(x), len(w))
        exact = x[:, None] * w
        error = m(x[:, None], w) - exact
        return Errors(error.double(), exact.double(), counts.double() / counts.sum())

    def _format(self) -> str:
        return describe_operands(self.bits, self.signs)

    def __add__(self, other: "Histogram") -> "Histogram":
        if self._format() != other._format():
            raise ValueError(
                f"the layers have both {self._format()} and {other._format()} codes; take each "
                "layer's histogram alone"
            )
        pairs = None if self.pairs is None or other.pairs is None else self.pairs + other.pairs
        return histogram_of(self.signs, self.x + other.x, self.w + other.w, pairs)

    def __repr__(self) -> str:
        return f"Histogram({self._format()}, {self.macs:,} MACs)"


def histogram_of(signs: Signs, x: Tensor, w: Tensor, pairs: Tensor | None) -> Histogram:
    return Histogram(any(signs), x, w, pairs, signs)


def count(codes: Codes, m: Multiplier) -> Histogram:
    """The histogram of one product."""
    x_side, w_side = (1 << bits for bits in m.bits)
    if is_wide(m.bits):
        x = reduce(add, (part.flatten().bincount(minlength=x_side) for part in codes.x_parts()))
        w = codes.w.flatten().bincount(minlength=w_side) * codes.rows
        return histogram_of(m.signs, x.cpu() * codes.w.shape[1], w.cpu(), None)

    # Each activation in column k meets each weight in column k, so the counts of pairs are a
    # matrix product of the columns' own histograms. float64 holds them exactly.
    pairs = torch.zeros(x_side, w_side, dtype=torch.int64, device="cpu")
    step = max(1, _BINS_AT_ONCE // (codes.w.shape[2] * max(x_side, w_side)))
    for groups in map(Codes, codes.patches.split(step), codes.w.split(step)):
        x = reduce(add, (_by_column(part, x_side) for part in groups.x_parts()))
        pairs += (x.T @ _by_column(groups.w, w_side)).long().cpu()
    return histogram_of(m.signs, pairs.sum(1), pairs.sum(0), pairs)


def _by_column(codes: Tensor, side: int) -> Tensor:
    """For codes [G, rows, K], the counts as [G * K, side]."""
    groups, _, depth = codes.shape
    starts = torch.arange(groups * depth, dtype=torch.int32, device=codes.device) * side
    bins = codes + starts.view(groups, 1, depth)
    return bins.flatten().bincount(minlength=groups * depth * side).view(-1, side).double()


def _quantiles(counts: Tensor) -> Tensor:
    """Bit patterns that are about as frequent among themselves as in `counts`."""
    below = counts.cumsum(0).double()
    places = (torch.arange(_QUANTILES, dtype=torch.float64, device="cpu") + 0.5) / _QUANTILES
    return torch.searchsorted(below, places * below[-1])
