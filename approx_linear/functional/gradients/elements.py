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
    if torch.compiler.is_compiling() or (grad.dtype, grad.stride()) != (
        values.dtype,
        values.stride(),
    ):
        grad = torch.empty_like(values).copy_(grad)
    if operand.format is not None:
        operators.mask_clipped(grad, operand)
    return grad
