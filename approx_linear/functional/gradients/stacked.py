"""Gradient tables of low rank, as one ordinary product for each gradient.

Where `table[own, other] = sum over terms of a[own] * b[other]`, the other operand is replaced by
all its `b` side by side. The product is then as many times wider, and `a` sums it down again.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from approx_linear.arithmetic import Operand
from approx_linear.functional.gradients.elements import Gradients
from approx_linear.functional.operators import stack_terms, unstack_terms
from approx_linear.functional.window import Window

# At this many, float32 products without tensor cores take about as long as the look-ups.
MOST_TERMS = 16

# Of a table's largest entry: four times what rounding to float32 may move it by.
_TOLERANCE = 2.0**-22


class Terms(NamedTuple):
    """A gradient table as `own @ other.T`. Both are float32, as [code, term]."""

    own: Tensor
    other: Tensor


def factor(table: Tensor, has_zero_point: bool, device: torch.device) -> Terms | None:
    """The fewest terms of a CPU table as [own, other], or None if they are too many.

    The other operand's zero point is subtracted from the first term, whose own side is then 1.
    That costs no term if the table has such a one anyway.
    """
    rest = table.detach().float().double()
    if not rest.isfinite().all():
        return None
    tolerance = _TOLERANCE * rest.abs().max()
    own, other = [], []
    if has_zero_point:
        own, other = [torch.ones_like(rest[:, 0])], [rest.mean(0)]
        rest -= other[0]
    directions = iter(torch.linalg.svd(rest, full_matrices=False).U.T)
    while not own or rest.abs().max() > tolerance:
        if len(own) >= MOST_TERMS:
            return None
        # With a largest entry of 1, the other side has the table's size, and so fits float16.
        direction = next(directions)
        own.append(direction / direction.abs().max())
        other.append(direction @ rest * direction.abs().max())
        rest -= own[-1].outer(other[-1])
    return Terms(*(torch.stack(side, 1).to(device, torch.float32) for side in (own, other)))


def linear(
    grad: Tensor, x: Operand, w: Operand, terms: tuple[Terms, Terms], needs: tuple[bool, bool]
) -> Gradients:
    grad_x = (
        _through(grad, x, stack_terms(w, terms[0].other, grad.dtype), terms[0])
        if needs[0]
        else None
    )
    if not needs[1]:
        return grad_x, None
    rows = stack_terms(x, terms[1].other, grad.dtype)
    if w.values.dim() == 2 and grad.dim() != 2:
        grad, rows = grad[None].flatten(0, -2), rows[None].flatten(0, -3)
    return grad_x, _through(grad.mT, w, rows, terms[1])


def _through(grad: Tensor, own: Operand, other: Tensor, terms: Terms) -> Tensor:
    product = grad @ other.flatten(-2)
    return unstack_terms(product.unflatten(-1, other.shape[-2:]), own, terms.own)


def conv2d(
    grad: Tensor,
    x: Operand,
    w: Operand,
    terms: tuple[Terms, Terms],
    window: Window,
    needs: tuple[bool, bool],
) -> Gradients:
    """Works with channels last, where a channel's terms are neighbouring channels of its group."""
    grad = grad.contiguous(memory_format=torch.channels_last)
    x, w = (side._replace(values=side.values.permute(0, 2, 3, 1).contiguous()) for side in (x, w))
    (top, left), (bottom, right) = window.padding_before, window.padding_after
    images, height, width, channels = x.values.shape
    grad_x = grad_w = None

    def backward(role: int, inputs: Tensor, weights: Tensor, padding: tuple[int, int]) -> Tensor:
        """From and to [., height, width, channel, term]. Of `role`, only the shape is read."""
        found: Tensor = torch.ops.aten.convolution_backward.default(
            grad,
            inputs.flatten(3).permute(0, 3, 1, 2),
            weights.flatten(3).permute(0, 3, 1, 2),
            None,
            window.stride,
            padding,
            window.dilation,
            False,
            (0, 0),
            window.groups,
            (role == 0, role == 1, False),
        )[role]
        return torch.unflatten(found.permute(0, 2, 3, 1), 3, (inputs, weights)[role].shape[3:])

    if needs[0]:
        weights = stack_terms(w, terms[0].other, grad.dtype)
        # torch pads evenly, so what one side has more is made part of the image.
        rows, columns = min(top, bottom), min(left, right)
        sizes = height + abs(top - bottom), width + abs(left - right)
        inputs = grad.new_empty((images, *sizes, channels, weights.shape[4]))
        stacked = backward(0, inputs, weights, (rows, columns))
        stacked = stacked.narrow(1, top - rows, height).narrow(2, left - columns, width)
        grad_x = unstack_terms(stacked, x, terms[0].own).permute(0, 3, 1, 2)
    if needs[1]:
        # The terms of the code of zero need not be zero, so the padding is written out.
        if top + bottom + left + right:
            x = x._replace(values=pad(x.values, (0, 0, left, right, top, bottom)))
        inputs = stack_terms(x, terms[1].other, grad.dtype)
        weights = grad.new_empty((*w.values.shape, inputs.shape[4]))
        stacked = backward(1, inputs, weights, (0, 0))
        grad_w = unstack_terms(stacked, w, terms[1].own).permute(0, 3, 1, 2)
    return grad_x, grad_w
