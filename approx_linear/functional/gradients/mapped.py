"""The estimators that are ordinary products of mapped operands: "ste" and "slope".

`maps` holds what stands for each code of x and of w, or None for the code itself.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from approx_linear.functional.gradients.operand import Gradients, Operand

Maps: TypeAlias = tuple[Tensor | None, Tensor | None]


def linear(grad: Tensor, x: Operand, w: Operand, maps: Maps, needs: tuple[bool, bool]) -> Gradients:
    grad_x = grad @ w.dequantized(grad.dtype, maps[1]) if needs[0] else None
    if not needs[1]:
        return grad_x, None
    rows = x.dequantized(grad.dtype, maps[0])
    if w.values.dim() == 2 and grad.dim() != 2:
        grad, rows = grad[None].flatten(0, -2), rows[None].flatten(0, -2)
    return grad_x, grad.mT @ rows


def conv2d(
    grad: Tensor,
    x: Operand,
    w: Operand,
    maps: Maps,
    window: Sequence[int],
    groups: int,
    needs: tuple[bool, bool],
) -> Gradients:
    top, bottom, left, right = padding = window[4:]
    # torch pads evenly and with zeros, but a map may turn the code of zero into something else.
    torch_pads = top == bottom and left == right and maps[0] is None
    grad_x, grad_w, _ = torch.ops.aten.convolution_backward.default(
        grad,
        _factor(x if torch_pads else x.padded(padding), grad.dtype, maps[0], needs[1]),
        _factor(w, grad.dtype, maps[1], needs[0]),
        None,
        window[:2],
        (top, left) if torch_pads else (0, 0),
        window[2:4],
        False,
        (0, 0),
        groups,
        (needs[0], needs[1], False),
    )
    if needs[0] and not torch_pads:
        grad_x = x.cropped(grad_x, padding)
    return grad_x if needs[0] else None, grad_w if needs[1] else None


def _factor(operand: Operand, dtype: torch.dtype, map: Tensor | None, is_read: bool) -> Tensor:
    """An operand is read for the other's gradient. For its own, only its shape and layout count."""
    return operand.dequantized(dtype, map) if is_read else operand.values.to(dtype)
