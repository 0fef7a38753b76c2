"""The estimator whose own products go through the multiplier: "approximate".

The output's gradient takes the place of the operand that is differentiated, so the activation is
still the first operand and the weight the second.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from approx_linear.arithmetic import Arithmetic, Operand
from approx_linear.functional import operators
from approx_linear.functional.gradients.elements import Gradients
from approx_linear.functional.window import Window
from approx_linear.multipliers import Multiplier


def linear(
    grad: Tensor, x: Operand, w: Operand, multiplier: Multiplier, needs: tuple[bool, bool]
) -> Gradients:
    return _backward(grad, x.values, w.values, multiplier, needs)


def conv2d(
    grad: Tensor,
    x: Operand,
    w: Operand,
    multiplier: Multiplier,
    window: Window,
    needs: tuple[bool, bool],
) -> Gradients:
    """A linear layer on every patch, so each forward product has one in each gradient."""
    images = window.pad(x.values)
    taps, stride, dilation, groups = (
        w.values.shape[2:],
        window.stride,
        window.dilation,
        window.groups,
    )
    patches = F.unfold(images, taps, dilation, 0, stride)

    def by_group(values: Tensor) -> Tensor:
        """[B, G * C, P] as [G, B * P, C]."""
        return torch.unflatten(values, 1, (groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)

    filters = w.values.flatten(1).unflatten(0, (groups, -1))
    grad_x, grad_w = _backward(
        by_group(grad.flatten(2)), by_group(patches), filters, multiplier, needs
    )
    if grad_x is not None:
        grad_x = grad_x.unflatten(1, patches.shape[::2]).permute(1, 0, 3, 2).flatten(1, 2)
        grad_x = window.crop(F.fold(grad_x, images.shape[2:], taps, dilation, 0, stride))
    return grad_x, None if grad_w is None else grad_w.reshape(w.values.shape)


def _backward(
    grad: Tensor, x: Tensor, w: Tensor, multiplier: Multiplier, needs: tuple[bool, bool]
) -> Gradients:
    grad_x = _multiply(grad, w.mT, multiplier) if needs[0] else None
    if not needs[1]:
        return grad_x, None
    if w.dim() == 2:
        grad, x = grad[None].flatten(0, -2), x[None].flatten(0, -2)
    return grad_x, _multiply(x.mT, grad.mT, multiplier).mT


def _multiply(x: Tensor, w: Tensor, multiplier: Multiplier) -> Tensor:
    """In float32. An integer multiplier quantises as a linear layer does by default."""
    x, w = x.detach().float(), w.detach().float()
    first, second = Operand(x), Operand(w)
    if formats := Arithmetic(multiplier).formats:
        first = Operand(x, formats[0], *operators.scales(x, 0, formats[0]))
        second = Operand(w, formats[1], *operators.scales(w, w.dim() - 1, formats[1]))
    return operators.contract(first, second, None, None, multiplier, torch.float32)
