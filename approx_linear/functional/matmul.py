"""The product of two activations."""

from typing import Any

from torch import Tensor

from approx_linear.arithmetic import ArithmeticLike
from approx_linear.functional.contraction import Contraction, contract
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.raw import as_batches
from approx_linear.functional.settings import settings_of


def matmul(
    input: Tensor,
    other: Tensor,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """`torch.matmul` with `multiplier` in every product. `input` is its first operand.

    `weight_format` is that of `other`. An integer multiplier quantises each operand with one range.
    With `per_token`, each row of `input` and each column of `other` has its own.
    """
    settings = settings_of(multiplier, gradient, kernel, fields, has_weight=False)
    return contract(arrange_matmul(input, other), settings)


def arrange_matmul(input: Tensor, other: Tensor) -> Contraction:
    if not isinstance(input, Tensor) or not isinstance(other, Tensor):
        raise TypeError(
            f"the operands are a {type(input).__name__} and a {type(other).__name__}; pass tensors"
        )
    if min(input.dim(), other.dim()) == 0 or input.shape[-1] != other.shape[-min(2, other.dim())]:
        raise ValueError(
            f"the operands have shapes {list(input.shape)} and {list(other.shape)}; transpose or "
            "reshape them to [..., M, K] and [..., K, N]"
        )
    if other.dim() == 1:
        return Contraction(input, other.unsqueeze(0), restore=lambda out: out.squeeze(-1))
    if other.dim() == 2:
        return Contraction(input, other.mT)
    batch, x, w = as_batches(input.unsqueeze(0) if input.dim() == 1 else input, other.mT)
    shape = (*batch, *input.shape[-2:-1], other.shape[-1])
    return Contraction(x, w, restore=lambda out: out.reshape(shape))
