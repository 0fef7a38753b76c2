"""The passes over an operand's elements that the estimators share."""

from typing import TypeAlias

import torch
from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.functional import operators

Gradients: TypeAlias = tuple[Tensor | None, Tensor | None]


def dequantized(operand: Operand, dtype: torch.dtype, map: Tensor | None) -> Tensor:
    """`scale * (map[code] - zero point)`, or the same of the code itself."""
    if operand.format is None:
        return operand.values.to(dtype)
    out = torch.empty_like(operand.values, dtype=dtype)
    operators.dequantize(out, operand, map)
    return out


def masked(grad: Tensor | None, operand: Operand) -> Tensor | None:
    """`grad` in the values' dtype and layout, and zero where they clip. May overwrite it."""
    if grad is None:
        return None
    values = operand.values
    # A traced backward pass may not read strides. The compiler removes a needless copy.
    is_traced = torch.compiler.is_compiling()
    grad = torch.empty_like(values).copy_(grad) if is_traced else laid_out(grad, values)
    if operand.format is not None:
        operators.mask_clipped(grad, operand)
    return grad


def laid_out(grad: Tensor, values: Tensor) -> Tensor:
    """In the values' dtype and layout."""
    is_alike = grad.dtype is values.dtype and grad.stride() == values.stride()
    return grad if is_alike else torch.empty_like(values).copy_(grad)
