"""The estimators that are ordinary products of mapped operands: "ste" and "slope".

`maps` holds what stands for each code of x and of w, or None for the code itself.
"""

from typing import TypeAlias

import torch
from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.functional.gradients.elements import Gradients, dequantized
from approx_linear.functional.window import AnyWindow, Transposed, swap_channels

Maps: TypeAlias = tuple[Tensor | None, Tensor | None]


def linear(grad: Tensor, x: Operand, w: Operand, maps: Maps, needs: tuple[bool, bool]) -> Gradients:
    grad_x = grad @ dequantized(w, grad.dtype, maps[1]) if needs[0] else None
    if not needs[1]:
        return grad_x, None
    rows = dequantized(x, grad.dtype, maps[0])
    return grad_x, weight_gradient(grad, rows) if w.values.dim() == 2 else grad.mT @ rows


def weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """Of a weight [N, K], which all leading dimensions share."""
    if grad.dim() != 2:
        grad, rows = grad[None].flatten(0, -2), rows[None].flatten(0, -2)
    return grad.mT @ rows


def conv2d(
    grad: Tensor,
    x: Operand,
    w: Operand,
    maps: Maps,
    window: AnyWindow,
    needs: tuple[bool, bool],
) -> Gradients:
    """Torch's own backward pass, which also takes the windows that others have lowered."""
    if isinstance(window, Transposed):
        return _transposed(grad, x, w, maps, window, needs)
    none = (0,) * len(window.stride)
    # torch pads evenly and with zeros, but a map may turn the code of zero into something else.
    torch_pads = window.padding_before == window.padding_after and maps[0] is None
    images = x if torch_pads else x._replace(values=window.pad(x.values))
    grad_x, grad_w, _ = torch.ops.aten.convolution_backward.default(
        grad,
        _factor(images, grad.dtype, maps[0], needs[1]),
        _factor(w, grad.dtype, maps[1], needs[0]),
        None,
        window.stride,
        window.padding_before if torch_pads else none,
        window.dilation,
        False,
        none,
        window.groups,
        (needs[0], needs[1], False),
    )
    if needs[0] and not torch_pads:
        grad_x = window.crop(grad_x)
    return grad_x if needs[0] else None, grad_w if needs[1] else None


def _transposed(
    grad: Tensor, x: Operand, w: Operand, maps: Maps, window: Transposed, needs: tuple[bool, bool]
) -> Gradients:
    grad_x, grad_w, _ = torch.ops.aten.convolution_backward.default(
        grad,
        _factor(x, grad.dtype, maps[0], needs[1]),
        swap_channels(_factor(w, grad.dtype, maps[1], needs[0]), window.groups),
        None,
        window.stride,
        window.padding,
        window.dilation,
        True,
        window.output_padding,
        window.groups,
        (needs[0], needs[1], False),
    )
    return grad_x if needs[0] else None, swap_channels(grad_w, window.groups) if needs[1] else None


def _factor(operand: Operand, dtype: torch.dtype, map: Tensor | None, is_read: bool) -> Tensor:
    """An operand is read for the other's gradient. For its own, only its shape and layout count."""
    return dequantized(operand, dtype, map) if is_read else operand.values.to(dtype)
