"""Means and variances of channels, and BatchNorm statistics that follow them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from approx_linear.analysis.passes import accumulate
from approx_linear.models.norms import read_statistics, write_statistics

# A variance from fewer values than this would throw the layers that follow far off.
_FEWEST_VALUES = 16


def sums_of(values: Tensor, channel_dim: int) -> Tensor:
    """For each channel, the number of finite values, their sum and the sum of their squares."""
    rows = values.movedim(channel_dim, -1).reshape(-1, values.shape[channel_dim]).double()
    counts, rows = rows.isfinite().sum(0), rows.nan_to_num(0, 0, 0)
    return torch.stack([counts, rows.sum(0), rows.square().sum(0)]).cpu()


def mean_of(sums: Tensor) -> Tensor:
    return sums[1] / sums[0].clamp(min=1)


def estimate(norm: _BatchNorm, sums: Tensor) -> bool:
    """Gives the norm the mean and the unbiased variance, if there were enough values."""
    is_enough, mean = sums[0] >= _FEWEST_VALUES, mean_of(sums)
    variance = ((sums[2] - mean * sums[1]) / (sums[0] - 1)).clamp(min=0)
    present = read_statistics(norm).to(sums)
    write_statistics(norm, torch.stack([mean, variance]).where(is_enough, present))
    return bool(is_enough.any())


@contextmanager
def following(
    norms: Mapping[str, _BatchNorm], is_wanted: Callable[[str], bool]
) -> Iterator[dict[str, Tensor]]:
    """Before each call, a norm takes the statistics of all its inputs so far. Yields their sums.

    Unlike a pass in training mode, this suits any batch size and leaves dropout off.
    """
    totals: dict[str, Tensor] = {}

    def follow(name: str, norm: _BatchNorm, arguments: Any, keywords: Any) -> None:
        if is_wanted(name):
            input = (*arguments, *keywords.values())[0]
            estimate(norm, accumulate(totals, name, sums_of(input, 1)))

    with ExitStack() as hooks:
        for name, norm in norms.items():
            handle = norm.register_forward_pre_hook(partial(follow, name), with_kwargs=True)
            hooks.callback(handle.remove)
        yield totals
