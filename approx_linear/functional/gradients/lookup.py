"""The estimators that look every product up in a gradient table: "difference" and the user's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import fold, pad

from approx_linear.functional.gradients.operand import Gradients, Operand
from approx_linear.functional.gradients.operators import lookup_gradient
from approx_linear.functional.operators import quantize
from approx_linear.multipliers.gradients import Tables

# The kernel reads the codes of a row in runs of this many.
_RUN = 16

# A convolution takes as many images at a time as have so many unfolded codes and outputs.
_ELEMENTS_AT_ONCE = 1 << 26


class _Rows(NamedTuple):
    """Codes [G, rows, K], with one range or one for each row."""

    codes: Tensor
    range: Tensor


def linear(
    grad: Tensor, x: Operand, w: Operand, tables: Tables, needs: tuple[bool, bool]
) -> Gradients:
    groups = w.values.shape[0] if w.values.dim() == 3 else 1
    rows = x.values.shape[1] if w.values.dim() == 3 else x.values.shape[:-1].numel()
    columns, depth = w.values.shape[-2:]
    x_codes, x_range = _quantize(x, x.values.reshape(groups * rows, depth))
    w_codes, w_range = _quantize(w, w.values.reshape(groups * columns, depth))
    grad_x, grad_w = _products(
        grad.reshape(groups, rows, columns),
        _Rows(x_codes.view(groups, rows, depth), x_range),
        _Rows(w_codes.view(groups, columns, depth), w_range),
        tables,
        needs,
    )
    return (
        None if grad_x is None else grad_x.reshape(x.values.shape),
        None if grad_w is None else grad_w.reshape(w.values.shape),
    )


def conv2d(
    grad: Tensor,
    x: Operand,
    w: Operand,
    tables: Tables,
    window: Sequence[int],
    groups: int,
    needs: tuple[bool, bool],
) -> Gradients:
    stride, dilation = (window[0], window[1]), (window[2], window[3])
    taps = (w.values.shape[2], w.values.shape[3])
    images, channels, pixels = grad.shape[0], grad.shape[1], grad.shape[2] * grad.shape[3]
    columns, depth = channels // groups, w.values.shape[1:].numel()
    codes, x_range = _quantize(x, x.padded(window[4:]).values)
    w_codes, w_range = _quantize(w, w.values)
    weights = _Rows(w_codes.reshape(groups, columns, depth), w_range)

    grad_x = grad.new_empty(codes.shape, dtype=x.values.dtype) if needs[0] else None
    grad_w = grad.new_zeros(w.values.shape, dtype=torch.float32) if needs[1] else None
    step = max(_ELEMENTS_AT_ONCE // (pixels * groups * (depth + _RUN + columns)), 1)
    for first in range(0, images, step):
        count = min(step, images - first)
        part = slice(first, first + count)
        ranges = x_range
        if x_range.shape[0] > 1:
            ranges = x_range[None, part, None].repeat(groups, 1, pixels, 1).view(-1, 2)
        outputs = grad[part].reshape(count, groups, columns, pixels).permute(1, 2, 0, 3)
        patches = patches_of(codes[part], taps, stride, dilation, groups)
        by_patch, by_weight = _products(
            outputs.flatten(2).mT,
            _Rows(patches.flatten(4).flatten(1, 3), ranges),
            weights,
            tables,
            needs,
        )
        if grad_x is not None and by_patch is not None:
            by_patch = by_patch.unflatten(1, (count, pixels)).permute(1, 0, 3, 2).flatten(1, 2)
            grad_x[part] = fold(by_patch, codes.shape[2:], taps, dilation, 0, stride)
        if grad_w is not None and by_weight is not None:
            grad_w += by_weight.reshape(grad_w.shape)
    return None if grad_x is None else x.cropped(grad_x, window[4:]), grad_w


def _quantize(operand: Operand, values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of an operand's values, reshaped or padded, and its range."""
    assert operand.range is not None
    return quantize(values, operand.range, operand.bits, operand.signed), operand.range


def patches_of(
    codes: Tensor, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int], groups: int
) -> Tensor:
    """A view of padded images as [group, image, y, x, channel, tap row, tap column]."""
    for axis in (0, 1):
        span = (taps[axis] - 1) * dilation[axis] + 1
        codes = codes.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
    codes = torch.unflatten(codes, 1, (groups, -1))
    return codes.permute(1, 0, 3, 4, 2, 5, 6)


def _products(
    grad: Tensor, x: _Rows, w: _Rows, tables: Tables, needs: tuple[bool, bool]
) -> Gradients:
    """The float32 gradients of x[G, M, K] and w[G, N, K], from grad[G, M, N]."""
    depth = x.codes.shape[2]
    p, q = x.codes, w.codes
    if depth % _RUN:
        p, q = pad(p, (0, -depth % _RUN)), pad(q, (0, -depth % _RUN))
    grad = grad.float()
    return (
        lookup_gradient(grad.mT, p, q, w.range, tables[0].mT)[..., :depth] if needs[0] else None,
        lookup_gradient(grad, q, p, x.range, tables[1])[..., :depth] if needs[1] else None,
    )
