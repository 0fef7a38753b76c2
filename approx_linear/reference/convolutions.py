"""Convolutions, as linear layers on their patches."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from approx_linear.arithmetic import Arithmetic, ArithmeticLike
from approx_linear.reference.products import (
    Rows,
    contract,
    scales_of,
)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    groups: int = 1,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """A linear layer on every patch. The zero padding goes through the multiplier.

    A given range is one (low, high) pair.
    """
    window = (stride, padding, dilation, groups)
    return _convolve(
        input, weight, bias, Arithmetic(multiplier), *window, input_range, weight_range
    )


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    stride: tuple[int, int, int] = (1, 1, 1),
    padding: tuple[int, int, int] = (0, 0, 0),
    dilation: tuple[int, int, int] = (1, 1, 1),
    groups: int = 1,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """`conv2d` over three axes."""
    window = (stride, padding, dilation, groups)
    return _convolve(
        input, weight, bias, Arithmetic(multiplier), *window, input_range, weight_range
    )


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    groups: int = 1,
    dilation: Sequence[int] | None = None,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """A transposed convolution of a batch, over any number of axes, with a size for each axis.

    Each output is a linear layer on just the inputs that reach it.
    """
    arithmetic, ones, zeros = (
        Arithmetic(multiplier),
        [1] * (input.dim() - 2),
        [0] * (input.dim() - 2),
    )
    steps = (stride or ones, padding or zeros, output_padding or zeros, dilation or ones)
    by_axis = list(map(_reaching, input.shape[2:], weight.shape[2:], *steps))
    filters = torch.cat([group.transpose(0, 1) for group in weight.chunk(groups)])
    by_image = scales_of(arithmetic, 0, input.flatten(1), 1, input_range)
    by_filter = scales_of(arithmetic, 1, filters.flatten(1), 1, weight_range)
    outs = []
    for reaching in itertools.product(*by_axis):
        x, w = input, filters
        for dim, pairs in enumerate(reaching, 2):
            pixels, taps = torch.tensor(pairs, dtype=torch.int64, device=x.device).view(-1, 2).T
            x, w = x.index_select(dim, pixels), w.index_select(dim, taps)
        rows = Rows(x.flatten(1), by_image), Rows(w.flatten(1), by_filter)
        outs.append(_by_groups(*rows, bias, groups, w.shape[2:].numel(), arithmetic))
    return torch.unflatten(torch.stack(outs, dim=-1), -1, [len(axis) for axis in by_axis])


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    arithmetic: Arithmetic,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    input_range: Tensor | None,
    weight_range: Tensor | None,
) -> Tensor:
    axes, patches = len(stride), pad(input, [side for side in padding[::-1] for _ in range(2)])
    for dim, (taps, step, gap) in enumerate(
        zip(weight.shape[2:], stride, dilation, strict=True), 2
    ):
        patches = patches.unfold(dim, (taps - 1) * gap + 1, step)[..., ::gap]
    patches = patches.movedim(1, 1 + axes).flatten(1 + axes)
    by_image = tuple(s[:, None] for s in scales_of(arithmetic, 0, input.flatten(1), 1, input_range))
    x = Rows(patches.flatten(1, axes), by_image)
    w = Rows(weight.flatten(1), scales_of(arithmetic, 1, weight.flatten(1), 1, weight_range))
    out = _by_groups(x, w, bias, groups, weight.shape[2:].numel(), arithmetic)
    return torch.unflatten(out.mT, -1, patches.shape[1:-1])


def _reaching(
    size: int, taps: int, stride: int, padding: int, added: int, dilation: int
) -> list[list[tuple[int, int]]]:
    """For each output along an axis of a transposed convolution, its inputs with their taps."""
    outputs = (size - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding + added
    pairs = [(i, k) for k in range(taps) for i in range(size)]
    return [
        [(i, k) for i, k in pairs if i * stride + k * dilation - padding == output]
        for output in range(outputs)
    ]


def _by_groups(
    x: Rows, w: Rows, bias: Tensor | None, groups: int, taps: int, arithmetic: Arithmetic
) -> Tensor:
    """Each group of w's rows takes its own share of x's columns."""
    outs, rows = [], torch.arange(len(w.values)).chunk(groups)
    for columns, own in zip(x.values.tensor_split(groups, dim=-1), rows, strict=True):
        filters = Rows(w.values[own], tuple(s[own] for s in w.scales))
        own_bias = None if bias is None else bias[own]
        operands = (
            _in_order(each, taps, arithmetic) for each in (Rows(columns, x.scales), filters)
        )
        outs.append(contract(next(operands), next(operands), own_bias, arithmetic))
    return torch.cat(outs, dim=-1)


def _in_order(rows: Rows, taps: int, arithmetic: Arithmetic) -> Rows:
    """Rows of (channel, tap), in the order in which the accumulator takes them."""
    if (
        arithmetic.accumulator is None
        or arithmetic.accumulator.order != "channels_last"
        or not taps
    ):
        return rows
    return rows._replace(values=torch.unflatten(rows.values, -1, (-1, taps)).mT.flatten(-2))
