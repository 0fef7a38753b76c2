"""The gradients of 3-D and transposed convolutions, for estimators that know only two axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.functional.codes import repeated
from approx_linear.functional.gradients.elements import Gradients
from approx_linear.functional.window import AnyWindow, Transposed, Window

Planar = Callable[[Tensor, Operand, Operand, Window], Gradients]
"""The gradients of a 2-D convolution."""


def conv(planar: Planar, grad: Tensor, x: Operand, w: Operand, window: AnyWindow) -> Gradients:
    if isinstance(window, Transposed):
        return _transposed(planar, grad, x, w, window)
    return _volume(planar, grad, x, w, window)


def _volume(planar: Planar, grad: Tensor, x: Operand, w: Operand, window: Window) -> Gradients:
    padded, depth, taps = window.pad(x.values), grad.shape[2], w.values.shape[2]
    images = repeated(x, window.slices(padded, taps), depth)
    filters = w._replace(values=w.values.flatten(1, 2))
    by_slice, grad_w = planar(
        grad.transpose(1, 2).flatten(0, 1), images, filters, window.in_plane()
    )
    grad_x = None
    if by_slice is not None:
        by_slice = by_slice.reshape(
            padded.shape[0], depth, padded.shape[1], taps, *padded.shape[3:]
        )
        grad_x, stride = torch.zeros_like(padded, dtype=torch.float32), window.stride[0]
        for tap in range(taps):
            read = grad_x[:, :, tap * window.dilation[0] :: stride][:, :, :depth]
            read.add_(by_slice[:, :, :, tap].transpose(1, 2))
        grad_x = window.crop(grad_x)
    return grad_x, None if grad_w is None else grad_w.reshape(w.values.shape)


def _transposed(
    planar: Planar, grad: Tensor, x: Operand, w: Operand, window: Transposed
) -> Gradients:
    """Its products are those of a 1 x 1 convolution with an output channel for each tap."""
    taps, axes = w.values.shape[2:], len(window.stride)
    after = tuple(p - extra for p, extra in zip(window.padding, window.output_padding, strict=True))
    spread = Window(window.stride, window.dilation, window.padding, after)
    by_tap = spread.patches(spread.pad(grad), taps)[0].flatten(1 + axes).flatten(1, axes).mT
    pixels = x._replace(values=x.values.flatten(2).unsqueeze(3))
    rows = repeated(w, w.values.flatten(2).mT.flatten(0, 1)[..., None, None], math.prod(taps))
    grad_x, grad_w = planar(by_tap.unsqueeze(3), pixels, rows, Window(groups=window.groups))
    if grad_w is not None:
        grad_w = grad_w.reshape(w.values.shape[0], -1, w.values.shape[1]).mT.reshape(w.values.shape)
    return None if grad_x is None else grad_x.reshape(x.values.shape), grad_w
