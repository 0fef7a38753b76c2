"""The operand order and the weight codes that suit a layer's histogram."""

from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.analysis.histograms import Histogram
from approx_linear.formats.codes import all_codes, is_wide
from approx_linear.multipliers import Multiplier
from approx_linear.nn import Adjustment

# What a squared mean error counts for, beside a variance, when the bias is going to absorb it.
_ABSORBED = 0.01
# A change must gain this share of the cost, so that rounding never decides one.
_MARGIN = 1e-6


class SplitError(NamedTuple):
    """The mean squared error is `varying + steady`."""

    varying: float
    """The part that changes with the activation."""
    steady: float
    """The part that each weight code has on average, which a bias can take away."""
    mean: float
    """The mean error, not squared."""


def split_error(m: Multiplier, histogram: Histogram) -> SplitError:
    error, _, share = histogram._errors(m)
    by_weight = (share * error).sum(0) / share.sum(0).clamp(min=torch.finfo(share.dtype).tiny)
    parts = ((error - by_weight) ** 2, by_weight**2, error)
    return SplitError(*(float((share * part).sum()) for part in parts))


def choose_wiring(
    m: Multiplier, histogram: Histogram, depth: int, *, swap: bool, remap: bool, is_corrected: bool
) -> Adjustment:
    """The adjustment with the least error in sums of `depth` products. A tie changes nothing."""
    mean_weight = _ABSORBED if is_corrected else 1.0
    # Swapping unlike operands would change the layer's quantisation, and not just its wires.
    orders = (
        (False, True) if swap and (m.bits[0], m.signs[0]) == (m.bits[1], m.signs[1]) else (False,)
    )
    candidates = [Adjustment(swapped) for swapped in orders]
    if remap and not is_wide(m.bits):
        maps = [_weight_map(order.applied_to(m), histogram, mean_weight) for order in candidates]
        candidates += map(Adjustment, orders, maps)

    best, least = candidates[0], torch.inf
    for candidate in candidates:
        error = split_error(candidate.applied_to(m), histogram)
        cost = error.varying + mean_weight * error.steady
        if not is_corrected:  # A sum's variance grows with its depth, and its squared mean faster.
            cost += (depth - 1) * error.mean**2
        if cost < least * (1 - _MARGIN):
            best, least = candidate, cost
    return best


def _weight_map(m: Multiplier, histogram: Histogram, mean_weight: float) -> Tensor | None:
    """For each weight code, the code whose products come nearest to its exact ones."""
    x, w = map(torch.from_numpy, map(all_codes, m.bits, m.signs))
    table, exact = m.table().double(), (x[:, None] * w).double()
    share = histogram.x.double() / histogram.macs
    costs = table.new_empty(len(w), len(w))
    for intended, column in enumerate(exact.T):
        error = table - column[:, None]
        mean = share @ error
        costs[intended] = share @ (error - mean).square() + mean_weight * mean.square()
    least, best = costs.min(1)
    weight_map = w[best].where(least < costs.diagonal() * (1 - _MARGIN), w)
    return None if weight_map.equal(w) else weight_map
