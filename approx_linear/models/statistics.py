"""What calibration remembers of an operand, and the ranges that it draws from that."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from approx_linear import reference
from approx_linear.arithmetic import Format
from approx_linear.functional import operators

# A bin is the top 16 bits of a float32. The bins are thus the same for every batch and rank, cover
# every magnitude in one pass, and are at most 1/128 of their values wide.
_BINS = 1 << 16
_FINITE = 0x7F80  # Bins of each sign below Inf and NaN.
_USUAL_HITS = 1 << 12  # Room for so many is set aside: 16 octaves of each sign.
_VALUES_AT_ONCE = 1 << 24
_OCTAVES = 10  # How far below the largest value the search for the least error goes.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_NOTHING, _NOTHING_FINITE = -2.0, -1.0


class Statistics:
    """The extremes of the finite values seen, and optionally their histogram.

    It works in place: a small tensor that outlived a layer's call would split the hole that an
    activation leaves in the heap, and so cost as much memory as that.
    """

    def __init__(self, device: torch.device, histogram: bool) -> None:
        self._has_histogram, room = histogram, _USUAL_HITS * histogram
        with torch.inference_mode(False):
            self.reach = torch.full((2,), _NOTHING, dtype=torch.float32, device=device)
            """How far the values go below and above zero; negative until there are finite ones."""
            # Few of the bins are ever hit, so only those are kept, and not on the device.
            self._bins = torch.empty(room, dtype=torch.int32, device="cpu").resize_(0)
            self._counts = torch.empty(room, dtype=torch.int64, device="cpu").resize_(0)

    def add(self, values: Tensor) -> None:
        if not values.numel():
            return
        values = values.detach().float()
        reach = operators.ranges(values, 0)[0].abs().where(values.isfinite().any(), _NOTHING_FINITE)
        self.reach.clamp_(min=reach.to(self.reach.device))
        for part in values.reshape(-1).split(_VALUES_AT_ONCE) if self._has_histogram else ():
            bins = (part.view(torch.int32) >> 16) & (_BINS - 1)
            is_few = len(bins) < _BINS
            self._count(*(bins.unique(return_counts=True) if is_few else _hit(bins.bincount())))

    def merge(self, other: "Statistics") -> None:
        self.reach.clamp_(min=other.reach)
        self._count(other._bins, other._counts)

    def merge_ranks(self) -> None:
        dist.all_reduce(self.reach, dist.ReduceOp.MAX)
        if self._has_histogram:
            counts = self._histogram().to(self.reach.device)
            dist.all_reduce(counts, dist.ReduceOp.SUM)
            self._bins, self._counts = _hit(counts.cpu())

    def is_empty(self) -> bool:
        return bool(self.reach[0] == _NOTHING)

    def has_finite(self) -> bool:
        return bool(self.reach[0] >= 0)

    def full_range(self) -> Tensor:
        return self._clipped(torch.inf)

    def percentile_range(self, percentile: float) -> Tensor:
        """Cut at the magnitude that this percentage of the non-zero values do not exceed."""
        below = self._finite_counts().sum(0).cumsum(0)
        last = torch.searchsorted(below, below[-1] * (percentile / 100))
        return self._clipped(_edges()[last + 1].item())

    def least_error_range(self, format: Format) -> Tensor:
        """Cut at the magnitude that gives the least squared error of rounding and clipping."""
        counts = self._finite_counts()
        signs, bins = counts.nonzero().unbind(1)
        # Bins are nearly as wide as a step, so their centres could all fall on codes by chance.
        edges, places = _edges(), (bins.double() * _GOLDEN_RATIO).frac()
        values = (torch.lerp(edges[bins], edges[bins + 1], places) * (1 - 2 * signs)).float()
        reach = self.reach.cpu()
        with torch.device("cpu"):  # Whatever the default device is.
            limits = reach.max() * torch.logspace(0, -_OCTAVES, 16 * _OCTAVES + 1, 2.0)
            ranges = torch.minimum(reach, limits[:, None]) * torch.tensor([-1, 1])
            rounded = reference.quantize(values.expand(len(limits), -1), format, 1, ranges)
        errors = (rounded.dequantize() - values).double().square() @ counts[signs, bins]
        return self._clipped(limits[errors.argmin()].item())

    def _histogram(self) -> Tensor:
        return self._counts.new_zeros(_BINS).index_put_((self._bins,), self._counts)

    def _count(self, bins: Tensor, counts: Tensor) -> None:
        bins, places = torch.cat([self._bins, bins.cpu()]).unique(return_inverse=True)
        counts = torch.cat([self._counts, counts.cpu()])
        self._bins.resize_(len(bins)).copy_(bins)
        self._counts.resize_(len(bins)).zero_().index_add_(0, places, counts)

    def _finite_counts(self) -> Tensor:
        """[sign, magnitude]. Zeros are left out, since they have a code in every range."""
        counts = self._histogram().view(2, -1)[:, :_FINITE].double()
        counts[:, 0] = 0
        return counts

    def _clipped(self, limit: float) -> Tensor:
        low, high = self.reach.double().clamp(max=limit).float()
        return torch.stack([-low, high])


def _hit(counts: Tensor) -> tuple[Tensor, Tensor]:
    bins = counts.nonzero().flatten()
    return bins.int(), counts[bins]


@functools.cache
def _edges() -> Tensor:
    """The least magnitude in each finite bin, then the largest float32."""
    patterns = torch.arange(_FINITE + 1, dtype=torch.int32, device="cpu") << 16
    return patterns.view(torch.float32).nan_to_num().double()
